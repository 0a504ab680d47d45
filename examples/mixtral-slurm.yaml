# muster run --on slurm --time 4:00:00 --image nvcr.io/nvidia/pytorch:25.10-py3 --mount /data:/data mixtral-slurm.yaml
num_nodes: 8
resources: {accelerators: "H100:8"}
envs:
  NCCL_IB_TIMEOUT: 19
  NCCL_IB_QPS_PER_CONNECTION: 4
  CUDA_DEVICE_MAX_CONNECTIONS: 1
  DATA: --data-path /data/web_text_document --tokenizer-model /data/tokenizer.model --save /data/mixtral
  SIZE: >-
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --num-query-groups 8
    --num-experts 8 --expert-model-parallel-size 8 --seq-length 4096 --global-batch-size 256 --train-iters 500000 --bf16
setup: python -m pip install --quiet 'transformers>=5' peft sentencepiece msgspec tensorboard
run: |
  torchrun --nnodes $SKYPILOT_NUM_NODES --node-rank $SKYPILOT_NODE_RANK --master-addr ${SKYPILOT_NODE_IPS%%[[:space:]]*} \
    --nproc-per-node $SKYPILOT_NUM_GPUS_PER_NODE -m muster.recipes.pretrain $DATA $SIZE \
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --group-query-attention \
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 \
    --moe-router-topk 2 --moe-aux-loss-coeff 1e-2 --micro-batch-size 1 --lr 1e-4 --min-lr 1e-5 --lr-decay-style cosine
