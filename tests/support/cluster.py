"""A one-node Kubernetes cluster in a Machine: etcd, an API server, containerd and a kubelet."""

import hashlib
import json
import secrets
import shutil
from pathlib import Path

from support import require, require_programs, wait_until
from support.machine import CHECKOUT, Machine

NODE, NODE_ADDRESS = "node", "10.9.0.1"
#: The reserved domain keeps a kubelet from ever asking a real registry.
REPOSITORY, PAUSE = "registry.invalid/warpproxy", "registry.invalid/pause:1"
#: What a kubelet would write. It finds them so already, in files that stand in for the host's.
_TUNABLES = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_PATH = "/opt/kubernetes/bin:/opt/debian/usr/bin:/opt/debian/usr/sbin:/usr/sbin:/usr/bin"
# The machine's cgroup may have no controllers, so nothing here enforces a pod's limits.
_CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "/opt/debian/usr/lib/cni"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
}
_CNI = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "subnet": "10.244.0.0/24",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }
    ],
}


class Cluster(Machine):
    def __init__(self, root, network):
        require_programs("kube-apiserver", "kubelet", "kubectl", "etcd", "helm")
        unpacked = CHECKOUT / ".tools" / "root"
        require((unpacked / "usr/bin/containerd").exists(), "needs `make test-kubernetes`")
        prefix = Path(shutil.which("kubelet")).resolve().parents[1]
        super().__init__(root, network, {"/opt/kubernetes": prefix, "/opt/debian": unpacked})
        self.kubeconfig = self.shared / "kubeconfig"

    def start_api_server(self):
        self.network.ip(f"address add {NODE_ADDRESS}/32 dev lo")
        token = secrets.token_hex(16)
        (self.shared / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        self.network.run(f"openssl genrsa -out {self.shared}/key.pem 2048")
        self.run("mkdir /var/lib/etcd && mount -t tmpfs tmpfs /var/lib/etcd")
        self._start("etcd", "--data-dir=/var/lib/etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379 --token-auth-file=/mnt/tokens",
            f"--advertise-address={NODE_ADDRESS} --service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=test --service-account-key-file=/mnt/key.pem",
            "--service-account-signing-key-file=/mnt/key.pem",
            "--disable-admission-plugins=ServiceAccount",
            "--kubelet-preferred-address-types=InternalIP",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        )
        self._wait_for("kubectl --kubeconfig /mnt/kubeconfig get namespace default")

    def start_node(self):
        self.network.sysctl({"net.ipv4.ip_forward": 1})
        (self.shared / "containerd.toml").write_text(_CONTAINERD)
        (self.shared / "kubelet.json").write_text(json.dumps(_KUBELET))
        self.run(f"mkdir -p /etc/cni/net.d && echo '{json.dumps(_CNI)}' >/etc/cni/net.d/0.conflist")
        for number, (name, value) in enumerate(_TUNABLES.items()):
            self.run(f"echo {value} >/run/{number} && mount --bind /run/{number} /proc/sys/{name}")
        self.run("ln -s null /dev/kmsg")
        for directory in ("/var/lib/containerd", "/var/lib/kubelet"):
            self.run(f"mkdir {directory} && mount -t tmpfs tmpfs {directory}")
        self._start("containerd", "--config /mnt/containerd.toml")
        self._wait_for("ctr version")
        self.run(f"PATH={_PATH} ctr -n k8s.io images import /mnt/image.tar")
        self._start(
            "kubelet",
            "--config=/mnt/kubelet.json --kubeconfig=/mnt/kubeconfig",
            f"--hostname-override={NODE} --node-ip={NODE_ADDRESS}",
        )
        self._wait_for(f"kubectl --kubeconfig /mnt/kubeconfig wait --for=condition=Ready no/{NODE}")

    def build_image(self, tag):
        """This machine's files, laid out as the Dockerfile's last stage. It needs no registry."""
        for name in ("healthcheck.py", "supervise.py"):
            shutil.copy(CHECKOUT / "deploy" / name, self.shared)
            self.run(f"cp /mnt/{name} /opt/warpproxy/")
        image = self.shared / "image"
        image.mkdir()
        self.run("tar -cf /mnt/image/layer.tar -C / bin sbin lib* usr etc opt/warpproxy")
        with (image / "layer.tar").open("rb") as layer:
            digest = hashlib.file_digest(layer, "sha256").hexdigest()
        manifest = []
        for name, command in ((f"{REPOSITORY}:{tag}", "warpproxy"), (PAUSE, "sleep infinity")):
            config = {
                "architecture": self.run("dpkg --print-architecture").strip(),
                "os": "linux",
                "config": {
                    "Entrypoint": command.split(),
                    "Env": ["PATH=/opt/warpproxy/bin:/usr/sbin:/usr/bin"],
                },
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
            }
            file = f"{len(manifest)}.json"
            (image / file).write_text(json.dumps(config))
            manifest.append({"Config": file, "RepoTags": [name], "Layers": ["layer.tar"]})
        (image / "manifest.json").write_text(json.dumps(manifest))
        self.run("cd /mnt/image && tar -cf ../image.tar --remove-files *")

    def kubectl(self, *words, stdin=""):
        return self.network.run(["kubectl", f"--kubeconfig={self.kubeconfig}", *words], stdin=stdin)

    def helm(self, *words):
        return self.network.run(["helm", f"--kubeconfig={self.kubeconfig}", *words])

    def create(self, thing, *options):
        """Returns it as the API server has admitted it."""
        return json.loads(
            self.kubectl("create", "-f-", "-ojson", *options, stdin=json.dumps(thing))
        )

    def journal(self):
        return self.run("journalctl --no-pager --lines 60 --output cat")

    def _start(self, program, *arguments):
        options = f"--unit={program} --setenv=PATH={_PATH} --property=DefaultDependencies=no"
        self.run(f"PATH={_PATH} systemd-run {options} {program} {' '.join(arguments)}")

    def _wait_for(self, command):
        def succeeds():
            assert not self.run("systemctl list-units -q --failed etcd* *kube* containerd*"), (
                self.journal()
            )
            return self.succeeds(f"sleep 1; PATH={_PATH} {command}")

        wait_until(succeeds, 600, command)
