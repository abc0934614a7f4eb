from shardplan.gpu_check.command import main

main()
