import os

# Before PyTorch is imported: tests fork their ranks, and each rank gets one thread.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# A process that has met a GPU cannot fork ranks, so only the ranks of support.gpu are shown one.
os.environ.setdefault("GPUS_FOR_TESTS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

LONG_FILES = (
    "survival/",
    "drill/",
    "cli/test_train",
    "distributed/test_exact",
    "train/test_compile",
    "train/test_real",
)


def pytest_collection_modifyitems(items):
    """Long files go first, so that the workers finish together."""
    items.sort(key=lambda item: not any(name in item.nodeid for name in LONG_FILES))
