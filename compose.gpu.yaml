# Replaces the CPU shards with one shard on TP GPUs:
#   MODEL=Qwen/Qwen3-8B TP=2 docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  shard:
    build:
      target: shard-cuda
      args:
        CUDA: ${CUDA:-12}
    environment:
      SHOAL_DEVICE: cuda
      SHOAL_TP: ${TP:-1}
      SHOAL_MAX_TOTAL_TOKENS: ${POOL_TOKENS:-}
    shm_size: 8gb # NCCL's buffers; Docker's default is 64 MiB.
    ulimits:
      memlock: -1
    deploy:
      replicas: 1 # Docker would give every replica the same GPUs.
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${TP:-1}
              capabilities: [gpu]
