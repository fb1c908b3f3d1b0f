"""A real MySQL on loopback, with its binary log on."""

import getpass
import socket
from pathlib import Path

from testbed import fetch
from testbed.process import Process, free_port

MYSQL = "mysql-server=9.6.0"


class MySql(Process):
    """The user `root` has no password."""

    def __init__(self, folder: Path):
        self.port = free_port()
        command = [fetch.conda(MYSQL) / "mysqld", "--no-defaults", f"--user={getpass.getuser()}"]
        command += [f"--datadir={folder / 'data'}", "--innodb-buffer-pool-size=32M", "--performance-schema=OFF"]
        fetch.run(*command, "--initialize-insecure")
        command += ["--bind-address=127.0.0.1", f"--port={self.port}", "--socket=mysql.sock", "--mysqlx=OFF"]
        command += ["--log-bin", "--binlog-row-metadata=FULL", "--default-time-zone=+00:00"]
        super().__init__(command, folder)
        self.wait_until(self._greets)

    def _greets(self) -> bool:
        with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
            return bool(connection.recv(1))
