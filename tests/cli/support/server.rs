//! Distribution builds of Redis and nginx, listening on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Lab, Process, tool, until};

pub struct Server {
    pub process: Process,
    pub port: u16,
    /// A frame that every stack of its event loop has.
    pub event_loop: &'static str,
    #[allow(dead_code, reason = "only the benchmarks use it")]
    load: String,
}

/// A port that no other test gets. The kernel's own choice could be made twice before a server listens on it, so these
/// are taken in turn from below its usual range.
pub fn free_port() -> u16 {
    const FIRST: u32 = 20_000;
    const COUNT: u32 = 12_000;
    static TRIED: AtomicU32 = AtomicU32::new(0);
    // Two runs of the tests that start together have close ids, and must start far apart.
    let start = std::process::id() % COUNT * 997;
    let mut ports =
        (0..COUNT).map(|_| (FIRST + (start + TRIED.fetch_add(1, Ordering::Relaxed)) % COUNT) as u16);
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// Waits until something accepts connections on `port`.
pub fn listening(mut process: Process, port: u16) -> Process {
    until(|| {
        TcpStream::connect(("127.0.0.1", port))
            .map_err(|error| format!("{error}: {}{}", process.output(), process.await_error("")))
    });
    process
}

pub fn redis_load(port: u16) -> Option<String> {
    Some(format!(
        "{} -h 127.0.0.1 -p {port} -q -c 20 -P 8 -n 100000 -t set,get,lpush,lrange_100",
        tool("redis-benchmark")?.display()
    ))
}

pub fn http_load(port: u16) -> Option<String> {
    Some(format!("{} -t 1 -c 20 -d 3 http://127.0.0.1:{port}/", tool("wrk")?.display()))
}

/// The command that starts nginx in the lab, with these settings outside and inside its `http` block.
pub fn nginx_with(lab: &Lab, main: &str, http: &str) -> Option<String> {
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;"));
    let configuration = format!("daemon off; pid nginx.pid; {main} http {{ {} {http} }}", folders.concat());
    std::fs::write(lab.path("nginx.conf"), configuration).unwrap();
    Some(format!("{} -e stderr -p . -c nginx.conf", tool("nginx")?.display()))
}

impl Server {
    /// The command that starts Redis, and its port.
    pub fn redis_command() -> Option<(String, u16)> {
        let port = free_port();
        Some((format!("{} --bind 127.0.0.1 --port {port} --save ''", tool("redis-server")?.display()), port))
    }

    pub fn nginx_command(lab: &Lab) -> Option<(String, u16)> {
        let port = free_port();
        let http = format!(
            "access_log off; server {{ listen 127.0.0.1:{port};
                location /missing {{ return 404; }} location / {{ return 200 hello; }} }}"
        );
        Some((nginx_with(lab, "worker_processes 2; events {}", &http)?, port))
    }

    pub fn redis(lab: &Lab) -> Option<Self> {
        let (command, port) = Self::redis_command()?;
        Some(Self {
            process: listening(lab.spawn(lab.line(&command)), port),
            port,
            event_loop: "aeMain",
            load: redis_load(port)?,
        })
    }

    pub fn nginx(lab: &Lab) -> Option<Self> {
        let (command, port) = Self::nginx_command(lab)?;
        let process = listening(lab.spawn(lab.line(&command)), port);
        Some(Self { process, port, event_loop: "ngx_process_events_and_timers", load: http_load(port)? })
    }

    /// The command that runs the server's usual load generator for a few seconds.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn load(&self, lab: &Lab) -> Command {
        lab.line(&self.load)
    }
}
