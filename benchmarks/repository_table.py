"""The repositories that benchmarks/repositories.py runs, each with the multi-GPU command from its own docs.

The commands differ from the documented ones in their arguments: 2 ranks, a few steps, and the tiny models and data that
repository_inputs.py writes into the folder `tiny`. The edits let the training run on a CPU, make it print a repeatable
loss for each step, or change a setting that it hard-codes. No edit changes an import.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Edit:
    """Replace every match of the regular expression `pattern` in `file`, which is relative to the clone."""

    file: str
    pattern: str
    replacement: str


@dataclass(frozen=True)
class Training:
    """How to measure a repository that trains on a CPU."""

    inputs: str  # the function of repository_inputs.py that writes its model and data, or "" if it needs none
    loss: str  # a regular expression whose group is the loss of one step
    fault_file: str
    fault_before: str  # the exception is planted before the first line of `fault_file` that starts with this
    first_step: str = ""  # a regular expression for the end of the first step, if the loss is printed before that
    torchrun: str = ""  # the same job, started directly by torchrun


@dataclass(frozen=True)
class Repository:
    name: str  # the folder of its clone
    source: str  # its owner and name on GitHub, and the commit that this entry was written for
    style: str
    command: str
    training: Training | None = None  # without this, the command is run only as far as it gets without a GPU
    folder: str = "."  # where the command runs, relative to the clone
    variables: dict[str, str] = field(default_factory=dict)
    import_path: str = ""  # the folder that `pip install -e` would put on sys.path
    edits: tuple[Edit, ...] = ()
    output: str = "output"  # deleted before each launch, so that none resumes another
    log: str = ""  # the file into which the command redirects its output


TORCHRUN = "torchrun --standalone --nproc_per_node 2"
TRAINER = """--use_cpu true --ddp_backend gloo --max_steps 4 --logging_steps 1 --per_device_train_batch_size 2
    --learning_rate 1e-3 --save_strategy no --report_to none --output_dir output"""
TRAINER_LOSS = r"\{'loss': '?([\d.e+-]+)"

NANOGPT = f"""{TORCHRUN} train.py config/train_gpt2.py --wandb_log=False --device=cpu --backend=gloo --compile=False
    --dtype=float32 --dataset=../tiny --n_layer=2 --n_head=2 --n_embd=32 --block_size=32 --batch_size=4
    --gradient_accumulation_steps=2 --max_iters=3 --eval_iters=1 --log_interval=1 --out_dir=output"""
ALPACA = f"""torchrun --nproc_per_node=2 --master_port=29611 train.py --model_name_or_path tiny/model
    --data_path tiny/instructions.json {TRAINER}"""
LLAMA_FACTORY = """examples/train_lora/qwen3_lora_sft.yaml model_name_or_path=tiny/model dataset_dir=tiny dataset=tiny
    template=default use_cpu=true ddp_backend=gloo bf16=false max_steps=4 logging_steps=1 gradient_accumulation_steps=1
    preprocessing_num_workers=1 dataloader_num_workers=0 plot_loss=false output_dir=output"""
TIMM = """--data-dir tiny --model test_resnet --num-classes 2 --img-size 32 --batch-size 2 --epochs 1 --workers 1
    --device cpu --no-prefetcher --log-interval 1 --output output"""
DIFFUSERS = """train_text_to_image.py --pretrained_model_name_or_path tiny/model --train_data_dir tiny/images
    --resolution 16 --train_batch_size 2 --max_train_steps 4 --seed 0 --output_dir output"""
NANOCHAT = f"""{TORCHRUN} -m scripts.base_train -- --depth=2 --aspect-ratio=32 --head-dim=32 --window-pattern=L
    --max-seq-len=32 --device-batch-size=2 --total-batch-size=128 --num-iterations=4 --eval-every=-1
    --core-metric-every=-1 --sample-every=-1"""
TRL = f"trl/scripts/sft.py --model_name_or_path tiny/model --dataset_name tiny/texts --bf16 false {TRAINER}"
FSDP2_EXAMPLE = "distributed/FSDP2/example.py"
DEEPSPEED_CHAT = "applications/DeepSpeed-Chat/training/step1_supervised_finetuning"
DEEPSPEED_CHAT_WRAPPER = "training_scripts/opt/single_node/run_1.3b.sh"

REPOSITORIES = (
    Repository(
        "nanoGPT",
        "karpathy/nanoGPT 3adf61e1",
        "torchrun",
        NANOGPT,
        Training("token_files", r"iter \d+: loss ([\d.]+)", "train.py", "scaler.step(optimizer)", torchrun=NANOGPT),
        edits=(
            Edit("train.py", r"f'cuda:\{ddp_local_rank\}'", "'cpu'"),
            Edit("train.py", r"torch\.cuda\.set_device\(device\)", "pass"),
            Edit("train.py", r", device_ids=\[ddp_local_rank\]", ""),
        ),
    ),
    Repository(
        "stanford_alpaca",
        "tatsu-lab/stanford_alpaca 761dc5b",
        "torchrun",
        ALPACA,
        Training("language_model", TRAINER_LOSS, "train.py", "trainer.train()", torchrun=ALPACA),
    ),
    Repository(
        "LLaMA-Factory",
        "hiyouga/LLaMA-Factory ff6d4d12e",
        "own CLI",
        f"llamafactory-cli train {LLAMA_FACTORY}",
        Training(
            "language_model",
            TRAINER_LOSS,
            "src/llamafactory/train/sft/workflow.py",
            "train_result = trainer.train(",
            torchrun=f"{TORCHRUN} src/llamafactory/launcher.py {LLAMA_FACTORY}",
        ),
        variables={"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"},
        import_path="src",
    ),
    Repository(
        "pytorch-image-models",
        "huggingface/pytorch-image-models aa4b5850",
        "shell script",
        f"./distributed_train.sh 2 {TIMM}",
        Training(
            "classified_images",
            r"Train: .*?Loss: ([\d.]+)",
            "train.py",
            "_backward(loss)\n\n",
            torchrun=f"{TORCHRUN} train.py {TIMM}",
        ),
        edits=(Edit("train.py", r"device_ids=\[device\]", "device_ids=None"),),
    ),
    Repository(
        "diffusers",
        "huggingface/diffusers 58eb52c080",
        "accelerate launch",
        f"accelerate launch --multi_gpu --num_processes 2 {DIFFUSERS}",
        Training(
            "diffusion_model",
            r"step_loss=([\d.e-]+)",
            "examples/text_to_image/train_text_to_image.py",
            "accelerator.backward(loss)",
            torchrun=f"{TORCHRUN} {DIFFUSERS}",
        ),
        folder="examples/text_to_image",
        variables={"ACCELERATE_USE_CPU": "true"},
    ),
    Repository(
        "nanochat",
        "karpathy/nanochat 92d63d4",
        "torchrun",
        NANOCHAT,
        Training("nanochat", r"\| loss: ([\d.]+)", "scripts/base_train.py", "loss = model(x, y)", torchrun=NANOCHAT),
        # Compiling the model would take far longer than everything that a launcher does.
        variables={"OMP_NUM_THREADS": "1", "NANOCHAT_BASE_DIR": "tiny", "TORCHDYNAMO_DISABLE": "1"},
        edits=(
            Edit("nanochat/common.py", r'if is_ddp_requested and device_type == "cuda":', "if is_ddp_requested:"),
            Edit("nanochat/common.py", r'torch\.device\("cuda", ddp_local_rank\)', 'torch.device("cpu")'),
            Edit("nanochat/common.py", r"torch\.cuda\.set_device\(device\)", "pass"),
            Edit("nanochat/common.py", r'backend="nccl", device_id=device', 'backend="gloo"'),
            Edit("nanochat/optim.py", r"\.get_future\(\)", ""),  # gloo has no future for reduce_scatter
        ),
        output="tiny/base_checkpoints",
    ),
    Repository(
        "trl",
        "huggingface/trl f2cd57710",
        "accelerate launch",
        f"""accelerate launch --config_file examples/accelerate_configs/multi_gpu.yaml --num_processes 2
            --mixed_precision no {TRL}""",
        Training("language_model", TRAINER_LOSS, "trl/scripts/sft.py", "trainer.train()", torchrun=f"{TORCHRUN} {TRL}"),
    ),
    Repository(
        "examples",
        "pytorch/examples 77f55b9",
        "torchrun",
        "torchrun --nproc_per_node 2 example.py",
        Training("", r"rank 0 loss (-?[\d.]+)", FSDP2_EXAMPLE, "loss.backward()"),
        folder="distributed/FSDP2",
        edits=(
            Edit(FSDP2_EXAMPLE, r"if not verify_min_gpu_count\(.*\):", "if False:"),
            Edit(FSDP2_EXAMPLE, r"backend=backend, device_id=device", 'backend="gloo"'),
            # The example leaves its layers' weights uninitialised, so its losses would differ from run to run.
            Edit(
                FSDP2_EXAMPLE, r"model\.reset_parameters\(\)", "[m.reset_parameters() for m in (model, *model.layers)]"
            ),
            Edit(FSDP2_EXAMPLE, r"in range\(10\)", "in range(4)"),
            Edit(
                FSDP2_EXAMPLE,
                r"optim\.zero_grad\(\)",
                r'\g<0>; print(f"rank {rank} loss {loss.item()} ")',
            ),
        ),
        output="checkpoints",
    ),
    Repository(
        "transformers",
        "huggingface/transformers v4.57.3",
        "torchrun",
        f"""torchrun --nproc_per_node 2 run_clm.py --model_name_or_path tiny/model --dataset_name tiny/texts
            --block_size 32 --do_train {TRAINER}""",
        Training(
            "language_model",
            TRAINER_LOSS,
            "examples/pytorch/language-modeling/run_clm.py",
            "train_result = trainer.train(",
        ),
        folder="examples/pytorch/language-modeling",
    ),
    Repository(
        "DeepSpeedExamples",
        "deepspeedai/DeepSpeedExamples 45b4b715",
        "shell script, deepspeed",
        f"bash {DEEPSPEED_CHAT_WRAPPER} output 0",
        Training(
            "deepspeed_chat",
            r"Rank: 0, loss = ([\d.]+)",
            f"{DEEPSPEED_CHAT}/main.py",
            "model.backward(loss)",
            first_step="Model Parameters: ",
        ),
        folder=DEEPSPEED_CHAT,
        import_path="applications/DeepSpeed-Chat",
        edits=(
            Edit(
                f"{DEEPSPEED_CHAT}/main.py",
                r"if args\.offload else FusedAdam",
                "if args.offload else torch.optim.AdamW",
            ),
            Edit(f"{DEEPSPEED_CHAT}/{DEEPSPEED_CHAT_WRAPPER}", r"deepspeed main\.py", "deepspeed --num_gpus 2 main.py"),
            Edit(
                f"{DEEPSPEED_CHAT}/{DEEPSPEED_CHAT_WRAPPER}",
                r"--output_dir \$OUTPUT",
                r"\g<0> --model_name_or_path tiny/model --data_path local/jsonfile --data_split 1,0,0 --max_seq_len 32"
                " --data_output_path tiny/cache --num_train_epochs 1 --dtype bf16 --print_loss",
            ),
        ),
        log="output/training.log",
    ),
    Repository(
        "yolov5",
        "ultralytics/yolov5 5081342f0",
        "python -m torch.distributed.run",
        """python -m torch.distributed.run --nproc_per_node 2 train.py --data tiny/boxes.yaml --weights ''
            --cfg yolov5n.yaml --img 64 --batch-size 4 --epochs 1 --workers 0 --device cpu --noautoanchor --noplots
            --nosave --project output""",
        Training("boxed_images", r"mean loss ([\d.]+)", "train.py", "scaler.scale(loss).backward()"),
        variables={"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true", "YOLOV5_CONFIG_DIR": "tiny"},
        edits=(
            Edit("train.py", r"assert torch\.cuda\.device_count\(\) > LOCAL_RANK.*", "pass"),
            Edit("train.py", r"torch\.cuda\.set_device\(LOCAL_RANK\)", "pass"),
            Edit("train.py", r'torch\.device\("cuda", LOCAL_RANK\)', 'torch.device("cpu")'),
            Edit("train.py", r'"nccl" if dist\.is_nccl_available\(\) else "gloo"', '"gloo"'),
            # Its progress bar is drawn by the clock, and so shows other steps from run to run.
            Edit(
                "train.py", r"\(mloss \* i \+ loss_items\) / \(i \+ 1\)", r'\g<0>; print(f"mean loss {mloss.sum()} ")'
            ),
            Edit("train.py", r"if cuda and RANK != -1:", "if RANK != -1:"),
            Edit("utils/torch_utils.py", r"device_ids=\[LOCAL_RANK\], output_device=LOCAL_RANK, static", "static"),
            Edit("utils/torch_utils.py", r"barrier\(device_ids=\[local_rank\]\)", "barrier()"),
            Edit("utils/torch_utils.py", r"barrier\(device_ids=\[0\]\)", "barrier()"),
        ),
    ),
    Repository(
        "litgpt",
        "Lightning-AI/litgpt 26857050",
        "self-launch, Lightning",
        """litgpt finetune tiny/model --devices 2 --precision 32-true --data JSON
            --data.json_path tiny/instructions.json --data.val_split_fraction 0.25 --data.num_workers 0
            --train.max_steps 4 --train.global_batch_size 4 --train.micro_batch_size 2 --train.lr_warmup_steps 1
            --eval.final_validation false --out_dir output""",
        Training("litgpt", r"loss train: ([\d.]+)", "litgpt/finetune/lora.py", "fabric.backward("),
        variables={"OMP_NUM_THREADS": "1"},
        import_path=".",
    ),
    Repository(
        "detectron2",
        "facebookresearch/detectron2 02b5c4e2",
        "self-launch, mp.spawn",
        """./train_net.py --num-gpus 2 --config-file ../configs/COCO-Detection/faster_rcnn_R_50_C4_1x.yaml
            MODEL.DEVICE cpu MODEL.WEIGHTS '' MODEL.RESNETS.NORM BN MODEL.RESNETS.WIDTH_PER_GROUP 4
            MODEL.RESNETS.STEM_OUT_CHANNELS 8 MODEL.RESNETS.RES2_OUT_CHANNELS 8 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8
            INPUT.MIN_SIZE_TRAIN (64,) DATASETS.TEST () DATALOADER.NUM_WORKERS 0 SOLVER.IMS_PER_BATCH 2
            SOLVER.MAX_ITER 4 SEED 1 OUTPUT_DIR output""",
        Training("coco", r"total_loss: ([\d.]+)", "detectron2/engine/train_loop.py", "losses.backward()"),
        folder="tools",
        variables={"OMP_NUM_THREADS": "1", "DETECTRON2_DATASETS": "tiny"},
        import_path=".",
        edits=(
            Edit("detectron2/engine/defaults.py", r"= \[comm\.get_local_rank\(\)\]", "= None"),
            Edit("detectron2/engine/defaults.py", r"period=20", "period=1"),
        ),
    ),
    Repository(
        "Megatron-LM",
        "NVIDIA/Megatron-LM d98e8a64dd",
        "shell script",
        "bash examples/gpt3/train_gpt3_175b_distributed.sh output output vocab.json merges.txt web_text_document",
        edits=(Edit("examples/gpt3/train_gpt3_175b_distributed.sh", "GPUS_PER_NODE=8", "GPUS_PER_NODE=2"),),
    ),
    Repository(
        "torchtitan",
        "pytorch/torchtitan b5bcd76c6",
        "shell script",
        "./run_train.sh",
        variables={"NGPU": "2", "MODULE": "llama3", "CONFIG": "llama3_debugmodel"},
    ),
    Repository(
        "OpenRLHF",
        "OpenRLHF/OpenRLHF 3c3be623",
        "deepspeed",
        """deepspeed --num_gpus 2 --module openrlhf.cli.train_sft --data.dataset Open-Orca/OpenOrca
            --actor.model_name_or_path meta-llama/Meta-Llama-3-8B --ckpt.output_dir output""",
        import_path=".",
    ),
    Repository(
        "LLaVA",
        "haotian-liu/LLaVA c121f04",
        "shell script, deepspeed",
        "bash scripts/v1_5/finetune.sh",
        import_path=".",
        edits=(Edit("scripts/v1_5/finetune.sh", r"(?m)^deepspeed ", "deepspeed --num_gpus 2 "),),
    ),
    # Its scripts give this command to a submission tool for the authors' cluster, which is left out here.
    Repository(
        "open-instruct",
        "allenai/open-instruct e6c3044aa",
        "accelerate launch",
        """accelerate launch --mixed_precision bf16 --num_processes 2 --use_deepspeed
            --deepspeed_config_file configs/ds_configs/stage3_no_offloading_accelerate.conf
            --deepspeed_multinode_launcher standard open_instruct/finetune.py
            --model_name_or_path meta-llama/Llama-3.1-8B --dataset_mixer_list allenai/tulu-3-sft-mixture 512""",
        import_path=".",
    ),
    Repository(
        "axolotl",
        "axolotl-ai-cloud/axolotl 067b021c8",
        "own CLI",
        "axolotl train examples/llama-3/lora-1b.yml -- --multi_gpu --num_processes 2",
        import_path="src",
    ),
    # Without Slurm, submitit starts the tasks on this machine, and the command returns without waiting for them.
    Repository(
        "dinov2",
        "facebookresearch/dinov2 b8931f7",
        "submitit",
        """python dinov2/run/train/train.py --nodes 1 --ngpus 2 --config-file dinov2/configs/train/vitl16_short.yaml
            --output-dir output""",
        import_path=".",
    ),
)
