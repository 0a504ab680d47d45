# muster run examples/pretrain.yaml              a small Mixtral on Python's own source, in a few minutes on a laptop
# muster run --env DATA='web/*.jsonl' --env FORMAT=jsonl examples/pretrain.yaml
name: pretrain
envs:
  RANKS: 2                                       # full size, Mixtral 8x7B: 8 on each of at least 2 hosts
  TOKENIZER: openai-community/gpt2               # Mixtral's tokenizer.model
  DATA: ""
  FORMAT: document
  STEPS: 100                                     # 500000
  OUT: out/pretrain                              # a folder that the hosts share
run: |
  library=$(python -c 'import os; print(os.path.dirname(os.__file__))')
  corpus=$(python -m muster data prepare "${DATA:-$library/*.py}" --format "$FORMAT" --tokenizer "$TOKENIZER" --append-eod)
  launch=(torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" --nproc-per-node "$RANKS"
          --master-addr "${SKYPILOT_NODE_IPS%%[[:space:]]*}" --master-port 29500)
  flags=(
    --data-path "$corpus" --save "$OUT" --train-iters "$STEPS" --lr-decay-style cosine --weight-decay 0.1
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --attention-dropout 0 --hidden-dropout 0 --moe-router-topk 2 --moe-aux-loss-coeff 1e-2
    --num-layers 2 --hidden-size 64 --ffn-hidden-size 128        # 32, 4096, 14336
    --num-attention-heads 4                                      # 32, --group-query-attention --num-query-groups 8
    --num-experts 4 --expert-model-parallel-size "$RANKS"        # 8, 8
    --seq-length 128 --micro-batch-size 2                        # 4096, 1, --global-batch-size 256 --bf16
    --lr 5e-3 --lr-warmup-iters 5                                # 1e-4, 500, --min-lr 1e-5
    --split 95,5,0 --eval-interval 50 --eval-iters 4             # 99990,8,2; 1000; 10
  )
  "${launch[@]}" -m muster.recipes.pretrain "${flags[@]}"
