# muster run --env DATA=wikihowAll.csv examples/summarize.yaml      any CSV with headline, title and text will do
name: summarize
envs:
  RANKS: 2                                       # full size: 4, one for each GPU
  MODEL: google-t5/t5-small                      # google-t5/t5-base
  DATA: data/wikihowAll.csv
  STEPS: 20                                      # --epochs 2 in place of --max_steps
  OUT: out/summarize
run: |
  launch=(torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" --nproc-per-node "$RANKS"
          --master-addr "${SKYPILOT_NODE_IPS%%[[:space:]]*}" --master-port 29500)
  flags=(
    --model_name "$MODEL" --data_path "$DATA" --output_dir "$OUT" --max_steps "$STEPS" --source_prefix "summarize: "
    --batch-size 2                               # 4
    --lr 5e-4                                    # 2e-3
    --max_source_length 256                      # 512
    --max_target_length 48                       # 150
    --max_eval_samples 32 --rouge_samples 32     # leave both out
  )
  "${launch[@]}" -m muster.recipes.summarize "${flags[@]}"
