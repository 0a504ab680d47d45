# muster run --env DATA=pairs.jsonl examples/dpo.yaml      any file with the columns prompt, chosen and rejected
name: dpo
envs:
  RANKS: 2                                       # full size: 8, one for each GPU
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct     # Qwen/Qwen2.5-7B-Instruct, with --zero_stage 3
  DATA: Dahoas/rm-static
  STEPS: 20                                      # --num_train_epochs 1 in place of --max_steps
  OUT: out/dpo
run: |
  launch=(torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" --nproc-per-node "$RANKS"
          --master-addr "${SKYPILOT_NODE_IPS%%[[:space:]]*}" --master-port 29500)
  flags=(
    --preset chat --model_name_or_path "$MODEL" --data_path "$DATA" --output_dir "$OUT" --max_steps "$STEPS"
    --max_seq_len 256                            # 2048
    --per_device_train_batch_size 1              # 2
    --lora_learning_rate 2e-4                    # 1e-5
    --per_device_eval_batch_size 4 --eval_iters 2    # leave both out
  )
  "${launch[@]}" -m muster.recipes.dpo "${flags[@]}"
