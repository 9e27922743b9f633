"""What a relay costs on a plain veth link: warpproxy beside HAProxy and nginx."""
