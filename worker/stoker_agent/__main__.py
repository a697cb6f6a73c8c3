import os
import signal

from stoker_api.protocol import ExitCode

if __name__ == "__main__":
    # Before the slow imports: the kernel drops a signal for which process 1 has no handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(ExitCode.INTERRUPTED))

    from stoker_agent.main import main

    main()
