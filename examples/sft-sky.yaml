# muster run --on sky --down examples/sft-sky.yaml      DeepSpeed-Chat's step 1 on two machines with a T4 each
name: sft
num_nodes: 2
resources: {accelerators: "T4:1"}
envs:
  MODEL: facebook/opt-1.3b
  DATA: Dahoas/rm-static Dahoas/full-hh-rlhf
  TRAINING: --num_train_epochs 1 --per_device_train_batch_size 8 --lora_dim 128 --lora_module_name decoder.layers.
setup: |
  python3 -m pip install --quiet torch 'transformers>=5' peft tensorboard msgspec pyarrow 'fsspec[http]'
run: |
  torchrun --nnodes $SKYPILOT_NUM_NODES --node-rank $SKYPILOT_NODE_RANK --master-addr ${SKYPILOT_NODE_IPS%%[[:space:]]*} \
    --nproc-per-node 1 -m muster.recipes.sft --model_name_or_path $MODEL --data_path $DATA --data_split 2,4,4 \
    --max_seq_len 512 --learning_rate 1e-3 --weight_decay 0.1 --only_optimize_lora $TRAINING --output_dir ~/output
