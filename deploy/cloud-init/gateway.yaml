#cloud-config
# A gateway VM with one interface, on Debian 12 or Ubuntu 24.04 or later.
# Set SOURCE to your copy of this repository. The VM routes from the start, with or without the proxy.
package_update: true
packages: [gcc, git, libbpf1, nftables, python3-dev, python3-venv]

write_files:
  - path: /etc/sysctl.d/90-warpproxy.conf
    content: |
      net.ipv4.ip_forward = 1
      net.ipv6.conf.all.forwarding = 1
      net.ipv4.tcp_wmem = 4096 16384 33554432
      net.ipv4.tcp_rmem = 4096 131072 33554432
  - path: /usr/local/sbin/install-warpproxy
    permissions: "0755"
    content: |
      #!/bin/sh
      set -eu
      SOURCE=https://git.example.com/warpproxy.git
      LAN=$(ip route show default | sed -n '1s/.* dev \([^ ]*\).*/\1/p')

      git clone --depth 1 "$SOURCE" /usr/local/src/warpproxy
      python3 -m venv /opt/warpproxy
      /opt/warpproxy/bin/pip install /usr/local/src/warpproxy
      ln -s /opt/warpproxy/bin/warpproxy /usr/local/bin/warpproxy

      mkdir -p /etc/warpproxy
      sed "s/^gateway = .*/gateway = \"$LAN\"/" /usr/local/src/warpproxy/deploy/systemd/warpproxy.toml \
        > /etc/warpproxy/warpproxy.toml
      cp /usr/local/src/warpproxy/deploy/systemd/warpproxy.service /etc/systemd/system/
      systemctl daemon-reload
      systemctl enable --now warpproxy
      warpproxy doctor

runcmd:
  - [sysctl, --load, /etc/sysctl.d/90-warpproxy.conf]
  - [/usr/local/sbin/install-warpproxy]
