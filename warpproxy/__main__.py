from warpproxy.cli import main

main()
