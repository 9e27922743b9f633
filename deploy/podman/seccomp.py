"""Prints Podman's default seccomp profile, changed to allow bpf() without CAP_SYS_ADMIN.

python3 deploy/podman/seccomp.py > warpproxy-seccomp.json
podman run --security-opt seccomp=warpproxy-seccomp.json ...
"""

import json
import sys
from pathlib import Path

source = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/containers/seccomp.json")
try:
    profile = json.loads(source.read_text())
except (OSError, ValueError) as error:
    sys.exit(f"cannot read {source} ({error}): name the default profile as the argument")
for rule in profile["syscalls"]:
    rule["names"] = [name for name in rule["names"] if name != "bpf"]
profile["syscalls"] = [rule for rule in profile["syscalls"] if rule["names"]]
profile["syscalls"].append({"names": ["bpf"], "action": "SCMP_ACT_ALLOW"})
json.dump(profile, sys.stdout, indent=1)
