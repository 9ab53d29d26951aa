"""The engine trains a model that is not the built-in decoder, through `Model` and `Stage` alone."""

import pytest
import torch
import torch.nn.functional as F
from support.engines import assemble, assert_tensors_close, batch_of, frozen, make_job, tokens_of
from support.models import write_config
from support.ranks import run_ranks

from phalanx.distributed.mesh import build_mesh
from phalanx.model.embedding import Embedding
from phalanx.model.loss import Head
from phalanx.model.module import ModuleOptions, UnitModule
from phalanx.model.stage import Stage, StageResults
from phalanx.spec.layout.sharding import FsdpUnit, FusedParameter, ParameterSlice, embedding_unit, head_unit
from phalanx.spec.model.parameters import Parameter, embedding_parameters, head_parameters
from phalanx.train.autotune.device import choose_precision
from phalanx.train.engine import Engine
from phalanx.train.guards.layer_hooks import LayerHooks

OPTIONS = ModuleOptions(torch.float64)
LAYERS = 2


class TanhBlock(UnitModule):
    def forward(self, hidden):
        return hidden + self.linear("matrix", hidden).tanh()


class TanhStage(Stage):
    def __init__(self, model, mesh, index):
        shape, last = model.shape, mesh.layout.stages - 1
        embedding = Embedding(embedding_unit(shape, 1, 0), OPTIONS, shape, mesh.tp) if index == 0 else None
        head = Head(head_unit(shape, 1, 0, index == 0), OPTIONS, shape.norm_eps) if index == last else None
        layers = range(LAYERS) if last == 0 else [index]
        super().__init__(index, embedding, [TanhBlock(model.unit(layer), OPTIONS) for layer in layers], head)
        self.width = shape.hidden

    def hidden_shape(self, stage, inputs):
        return inputs.micro_batch.tokens.numel(), self.width

    def forward(self, hidden, inputs):
        if self.embedding is not None:
            hidden = self.embedding(inputs.micro_batch.tokens.flatten())
        for block in self.blocks:
            hidden = block(hidden)
        if self.head is None:
            return hidden, StageResults({}, {})
        loss, results = self.head(hidden, None, inputs.head_function)
        return loss, StageResults(results, {})


class TanhModel:
    def __init__(self, shape):
        self.shape = shape
        self.matrices = [Parameter(f"tanh.{layer}", (shape.hidden, shape.hidden), "matrix") for layer in range(LAYERS)]

    def unit(self, layer):
        matrix = self.matrices[layer]
        return FsdpUnit("layer", (FusedParameter("matrix", (ParameterSlice(matrix, (0, 0), matrix.shape),)),), layer)

    def parameter_table(self):
        return [*embedding_parameters(self.shape), *self.matrices, *head_parameters(self.shape)]

    def build_stages(self, mesh):
        return [TanhStage(self, mesh, index) for index in mesh.layout.stages_of(mesh.coordinates.pp)]


def random_weights(model):
    torch.manual_seed(0)
    return {each.name: 0.3 * torch.randn(each.shape, dtype=torch.float64) for each in model.parameter_table()}


def engine_of(job, model):
    cpu = torch.device("cpu")
    return Engine(job, build_mesh(job.layout, cpu), choose_precision(job.run.train, cpu), model=model)


def first_step(rank, job):
    model = TanhModel(job.shape)
    engine, weights = engine_of(job, model), random_weights(model)
    LayerHooks(engine.stages)
    for shard in engine.state.weights():
        shard.data.copy_(weights[shard.name][shard.box])
    return float(engine.gradients(batch_of(engine, 0)).loss), frozen(engine.gradient_tensor_shards())


@pytest.mark.parametrize("layout", [{"dp": 2, "recompute": "full"}, {"pp": 2}], ids=str)
def test_another_model_gets_the_gradients_of_autograd(tmp_path, layout):
    job = make_job(write_config(tmp_path, "llama", tie_word_embeddings=False, pad_token_id=None), layout)
    losses, gradients = zip(*run_ranks(2, first_step, job), strict=True)

    weights = {name: values.requires_grad_() for name, values in random_weights(TanhModel(job.shape)).items()}
    tokens = torch.from_numpy(tokens_of(job, 0))
    hidden = weights["model.embed_tokens.weight"][tokens[:, :-1].flatten()]
    for layer in range(LAYERS):
        hidden = hidden + (hidden @ weights[f"tanh.{layer}"].T).tanh()
    hidden = F.rms_norm(hidden, hidden.shape[1:], weights["model.norm.weight"], job.shape.norm_eps)
    loss = F.cross_entropy(hidden @ weights["lm_head.weight"].T, tokens[:, 1:].flatten())
    loss.backward()
    assert losses == pytest.approx([loss.item(), loss.item()], rel=1e-12)
    assert_tensors_close(assemble(gradients), {name: each.grad.numpy() for name, each in weights.items()}, 1e-10)


def test_a_tensor_that_the_table_lacks_is_refused(tmp_path):
    job = make_job(write_config(tmp_path, "llama"))

    class Incomplete(TanhModel):
        def parameter_table(self):
            return [each for each in super().parameter_table() if each.name != "tanh.1"]

    def build(rank):
        with pytest.raises(ValueError, match=r"holds tanh\.1 of shape"):
            engine_of(job, Incomplete(job.shape))

    run_ranks(1, build)
