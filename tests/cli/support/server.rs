//! Distribution builds of Redis and nginx, listening on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use super::{Lab, Process, tool, until};

pub struct Server {
    pub process: Process,
    pub port: u16,
    /// A frame that every stack of its event loop has.
    pub event_loop: &'static str,
    client: (std::path::PathBuf, fn(u16) -> String),
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Server {
    fn listening(self) -> Self {
        until(|| {
            TcpStream::connect(("127.0.0.1", self.port))
                .map_err(|error| format!("{error}: {}", self.process.output()))
        });
        self
    }

    pub fn redis(lab: &Lab) -> Option<Self> {
        let (program, client, port) = (tool("redis-server")?, tool("redis-benchmark")?, free_port());
        let process = lab.spawn(lab.command(program, &format!("--bind 127.0.0.1 --port {port} --save ''")));
        let load =
            |port| format!("-h 127.0.0.1 -p {port} -q -c 20 -P 8 -n 100000 -t set,get,lpush,lrange_100");
        Some(Self { process, port, event_loop: "aeMain", client: (client, load) }.listening())
    }

    pub fn nginx(lab: &Lab) -> Option<Self> {
        let (program, client, port) = (tool("nginx")?, tool("wrk")?, free_port());
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"));
        let configuration = format!(
            "daemon off; worker_processes 2; pid nginx.pid; events {{}}
             http {{ access_log off; {} server {{ listen 127.0.0.1:{port};
                location /missing {{ return 404; }} location / {{ return 200 hello; }} }} }}",
            folders.concat()
        );
        std::fs::write(lab.path("nginx.conf"), configuration).unwrap();
        let process = lab.spawn(lab.command(program, "-e stderr -p . -c nginx.conf"));
        let load = |port| format!("-t 1 -c 20 -d 3 http://127.0.0.1:{port}/");
        Some(
            Self { process, port, event_loop: "ngx_process_events_and_timers", client: (client, load) }
                .listening(),
        )
    }

    /// The server's usual load generator, for a few seconds.
    pub fn load(&self, lab: &Lab) -> Command {
        lab.command(&self.client.0, &self.client.1(self.port))
    }
}
