# Peaks, best measured matmuls, memory bandwidths and links are from Stas Bekman's Machine Learning Engineering Open
# Book (github.com/stas00/ml-engineering). Max 1550's are from Argonne's Aurora guide and arXiv 2605.07726.
# Latencies, host figures, fp32 and fp64 rates and prices are round figures for a usual node: state your own in a file.
# Watts are the rated ones, from the same book; a Max 1550 tile has half its card's 600. Idle is taken as 15% of that.
a100-80gb:
  generation: ampere
  memory_bytes: 85899345920
  bf16_flops: 312e12
  fp32_flops: 19.5e12
  fp64_flops: 19.5e12
  best_matmul_flops: 271.2e12
  memory_bandwidth: 2039e9
  node_link: {bandwidth: 300e9, latency: 2e-6}
  rail_link: {bandwidth: 25e9, latency: 10e-6}
  watts: 400
  price_per_hour: [1.2, 3.5]
a100-40gb:
  like: a100-80gb
  memory_bytes: 42949672960
  memory_bandwidth: 1555e9
  price_per_hour: [1.0, 2.8]
h100-sxm:
  generation: hopper
  memory_bytes: 85899345920
  bf16_flops: 989e12
  fp32_flops: 67e12
  fp64_flops: 67e12
  best_matmul_flops: 794.5e12
  memory_bandwidth: 3350e9
  node_link: {bandwidth: 450e9, latency: 2e-6}
  rail_link: {bandwidth: 50e9, latency: 10e-6}
  host_memory_bytes: 2199023255552
  host_bandwidth: 50e9
  watts: 700
  price_per_hour: [2.0, 5.0]
h200:
  like: h100-sxm
  memory_bytes: 150754820096
  memory_bandwidth: 4800e9
  price_per_hour: [2.5, 6.0]
b200:
  like: h100-sxm
  generation: blackwell
  memory_bytes: 192265846784
  bf16_flops: 2250e12
  fp32_flops: 75e12
  fp64_flops: 37e12
  best_matmul_flops: 1745e12
  memory_bandwidth: 8000e9
  node_link: {bandwidth: 900e9}
  watts: 1000
  price_per_hour: [4.0, 9.0]
mi300x:
  memory_bytes: 206158430208
  bf16_flops: 1307e12
  fp32_flops: 163e12
  fp64_flops: 163e12
  best_matmul_flops: 668.4e12
  memory_bandwidth: 5300e9
  node_link: {bandwidth: 448e9, latency: 2e-6}
  peer_bandwidth: 64e9
  rail_link: {bandwidth: 50e9, latency: 10e-6}
  host_memory_bytes: 2199023255552
  host_bandwidth: 50e9
  watts: 750
  price_per_hour: [2.0, 5.0]
# A device is one of a card's two tiles. 15 GB/s was measured between tiles on different cards, and each tile is
# taken to have such a link to each of the other seven.
max-1550:
  memory_bytes: 68719476736
  bf16_flops: 419.5e12
  fp32_flops: 26e12
  fp64_flops: 26e12
  best_matmul_flops: 256e12
  memory_bandwidth: 1638.4e9
  node_link: {bandwidth: 105e9, latency: 5e-6}
  peer_bandwidth: 15e9
  rail_link: {bandwidth: 6.25e9, latency: 10e-6}
  host_memory_bytes: 549755813888
  watts: 300
  price_per_hour: [0.5, 1.5]
