# Real vLLM on GPUs 0 and 1 in place of the simulated replicas, and no made-up traffic:
#
#   MODEL=Qwen/Qwen3-8B docker compose -f docker-compose.yml -f docker-compose.vllm.yml up

x-vllm: &vllm
  image: vllm/vllm-openai:${VLLM_VERSION:-v0.32.0}
  command:
    - ${MODEL:-Qwen/Qwen3-8B}
    - --max-model-len=${MAX_MODEL_LEN:-16384}
    - --enable-prompt-tokens-details
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["models:/root/.cache/huggingface"]
  ipc: host
  restart: unless-stopped

x-gateway: &gateway
  environment:
    KNEEGATE_REPLICAS: http://vllm-1:8000,http://vllm-2:8000
    # The sample keys are public. Without them there is one anonymous principal.
    KNEEGATE_PRINCIPALS_FILE: ""
  depends_on: !override [redis, vllm-1, vllm-2]

services:
  gateway-1: *gateway
  gateway-2: *gateway

  vllm-1:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  vllm-2:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  replica-1: {profiles: [simulated]}
  replica-2: {profiles: [simulated]}
  traffic: {profiles: [simulated]}

volumes:
  models:
