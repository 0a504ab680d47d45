# muster run --env DATA=pairs.jsonl examples/reward.yaml      any file with the columns prompt, chosen and rejected
name: reward
envs:
  RANKS: 2                                       # full size: 8, one for each GPU
  MODEL: distilbert/distilgpt2                   # facebook/opt-350m
  DATA: Dahoas/rm-static
  STEPS: 20                                      # --num_train_epochs 1 in place of --max_steps
  OUT: out/reward
run: |
  launch=(torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" --nproc-per-node "$RANKS"
          --master-addr "${SKYPILOT_NODE_IPS%%[[:space:]]*}" --master-port 29500)
  flags=(
    --model_name_or_path "$MODEL" --data_path "$DATA" --output_dir "$OUT" --max_steps "$STEPS" --pack --dropout 0
    --data_split 0,1,0                           # 2,4,4, to leave rows for DeepSpeed-Chat's other steps
    --max_seq_len 256                            # 512
    --per_device_train_batch_size 1              # 4
    --per_device_eval_batch_size 4 --eval_iters 4    # leave both out
  )
  "${launch[@]}" -m muster.recipes.reward "${flags[@]}"
