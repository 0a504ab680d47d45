# muster run examples/sft.yaml                   LoRA on GSM8K, in a few minutes on a laptop
# muster run --env DATA=mine.jsonl examples/sft.yaml       any file with the columns question and answer
name: sft
envs:
  RANKS: 2                                       # full size: 8, one for each GPU
  MODEL: distilbert/distilgpt2                   # facebook/opt-1.3b
  DATA: hf://datasets/openai/gsm8k/main
  STEPS: 20                                      # --num_train_epochs 16 in place of --max_steps
  OUT: out/sft
run: |
  launch=(torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" --nproc-per-node "$RANKS"
          --master-addr "${SKYPILOT_NODE_IPS%%[[:space:]]*}" --master-port 29500)
  flags=(
    --model_name_or_path "$MODEL" --output_dir "$OUT" --max_steps "$STEPS"
    --pack --max_seq_len 512 --only_optimize_lora
    --data_path "$DATA"                          # Dahoas/rm-static Dahoas/full-hh-rlhf
    --columns question answer                    # leave out
    --data_split 1,9,0                           # 2,4,4
    --per_device_train_batch_size 1              # 8
    --lora_dim 16 --lora_alpha 32                # --lora_dim 128
    --lora_module_name transformer.h.            # decoder.layers.
    --lora_learning_rate 2e-3                    # 5e-4, with --weight_decay 0.1
  )
  "${launch[@]}" -m muster.recipes.sft "${flags[@]}"
