"""What `--dry-run` prints, for the pod templates that people have. No cluster is needed."""

import json

import pytest
import yaml

pytestmark = pytest.mark.integration

POD = {
    "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "team", "priority": 3}},
    "spec": {
        "nodeSelector": {"pool": "h100"},
        "containers": [
            {"name": "main", "image": "my/train:1", "resources": {"limits": {"amd.com/gpu": 4, "memory": "1Ti"}}},
            {"name": "proxy", "image": "proxy:1"},
        ],
    },
}


@pytest.fixture
def dry_run(ws):
    def dry_run(*flags, code=0, **options):
        result = ws.muster("run", "--on", "kubernetes", "--dry-run", *flags, "train.py", code=code, **options)
        return result.stderr if code else result.stdout

    return dry_run


def job_in(manifests):
    job = next(yaml.load_all(manifests, yaml.CSafeLoader))
    return json.loads(json.dumps(job).replace(job["metadata"]["name"], "NAME"))


def test_a_template_is_read_alike_in_each_of_its_usual_forms(ws, dry_run):
    forms = [
        yaml.safe_dump(POD),
        json.dumps({"apiVersion": "v1", "kind": "Pod", **POD}),
        "\ufeff---\r\n" + yaml.safe_dump({"kind": "PodTemplate", "template": POD}).replace("\n", "\r\n") + "---\r\n",
        yaml.safe_dump({"kind": "Job", "metadata": POD["metadata"], "spec": {"template": {"spec": POD["spec"]}}}),
    ]
    job, *others = (job_in(dry_run("--pod-template", ws.write("pod.yaml", form.encode()))) for form in forms)
    assert others == [job] * 3
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert job["metadata"]["labels"].items() >= {"kueue.x-k8s.io/queue-name": "team", "priority": "3"}.items()
    assert (pod["nodeSelector"], container["image"]) == ({"pool": "h100"}, "my/train:1")
    assert container["resources"]["limits"] == {"amd.com/gpu": 4, "memory": "1Ti"}
    assert pod["initContainers"] == [{"name": "proxy", "image": "proxy:1", "restartPolicy": "Always"}]


def test_a_whole_job_keeps_its_own_settings_and_the_ignored_ones_are_named(ws, dry_run):
    metadata = {"namespace": "team", "annotations": {"owner": "ada"}}
    kept = {"activeDeadlineSeconds": 3, "suspend": True, "ttlSecondsAfterFinished": 0}
    spec = kept | {"parallelism": 9, "template": POD}
    ws.write("job.yaml", yaml.safe_dump({"kind": "Job", "metadata": metadata | {"name": "x"}, "spec": spec}))
    result = ws.muster("run", "--on=kubernetes", "--dry-run", "--pod-template=job.yaml", "train.py")
    job = job_in(result.stdout)
    assert job["metadata"].items() >= metadata.items() and job["spec"].items() >= (kept | {"parallelism": 1}).items()
    assert "ignoring metadata.name, spec.parallelism in job.yaml" in result.stderr
    job = job_in(dry_run("--pod-template=job.yaml", "--namespace=other", "--ttl=5"))
    assert (job["metadata"]["namespace"], job["spec"]["ttlSecondsAfterFinished"]) == ("other", 5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "does not describe exactly one pod"),
        ("spec: [", "is not valid YAML"),
        ("kind: Deployment", "describes a Deployment, and not a pod"),
        ("spec:\nvolumes: []", "has `volumes` beside `spec`"),
        ("spec:\n  containers:\n    name: a", "`containers` in pod.yaml is not a list"),
        ("a: &a [*a]", "is not valid YAML"),
        ("".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9 if n else 1}]\n" for n in range(12)), "limit of 1 MiB"),
    ],
    ids=["empty", "broken", "deployment", "indent", "no dash", "circle", "aliases"],
)
def test_a_wrong_template_is_refused_with_its_cause(ws, dry_run, text, words):
    ws.write("pod.yaml", text)
    assert words in dry_run("--image", "a", "--pod-template", "pod.yaml", code=2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "needs an image"),
        (("--image=a", "--gpus", "H100:8"), "put a nodeSelector in --pod-template"),
        (("--image=a", "--nnodes", "2", "--spares", "1"), "--max-restarts in place of --spares"),
        (("--image=a", "--env", "A B=1"), "does not take 'A B'"),
    ],
)
def test_what_kubernetes_cannot_do_is_refused(dry_run, flags, words):
    assert words in dry_run(*flags, code=2)


def test_no_secret_is_in_the_manifests(dry_run):
    given = "--env=FROM_SHELL", "--env=HF_TOKEN=typed-secret", "--notify=curl https://hook/url-secret", "--env=LR=3e-4"
    manifests = dry_run("--image=a", *given, env={"FROM_SHELL": "shell-secret"})
    assert "kind: Secret" not in manifests
    assert not [word for word in ("shell-secret", "typed-secret", "url-secret") if word in manifests]
    env = {each["name"]: each for each in job_in(manifests)["spec"]["template"]["spec"]["containers"][0]["env"]}
    assert env["LR"]["value"] == "3e-4"
    assert env["HF_TOKEN"]["valueFrom"] == {"secretKeyRef": {"name": "NAME", "key": "env.HF_TOKEN"}}


def test_only_what_looks_like_a_secret_is_hidden_in_the_output(ws, dry_run):
    theirs = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}} for name in ("HF_TOKEN", "REGION")
    ]
    ws.write("pod.yaml", yaml.safe_dump({"containers": [{"image": "a", "env": theirs}]}))
    shell = {"NCCL_DEBUG": "INFO", "WANDB_PROJECT": "llama-finetune", "HUB": "hf_" + "a1" * 17}
    flags = [f"--env={each}" for each in (*shell, "DB_PASSWORD=admin", "DB_PASS=123", "PAD_TOKEN=<pad>")]
    (container,) = job_in(dry_run("--pod-template=pod.yaml", *flags, env=shell))["spec"]["template"]["spec"][
        "containers"
    ]
    plain = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    assert plain.keys().isdisjoint([*shell, "DB_PASSWORD", "DB_PASS"]) and plain["PAD_TOKEN"] == "<pad>"
    assert plain["MUSTER_TASK_SECRETS"] == "DB_PASSWORD HF_TOKEN HUB"
