//! Tells the connections that a process has accepted as a server from its other descriptors.

use procfs::process::{FDTarget, Process};
use rustc_hash::FxHashMap;

use super::roles::{Protocol, SocketRole, socket_roles};
use crate::model::Pid;

const MAX_SOCKETS: usize = 200_000;

#[derive(Default)]
pub struct Sockets {
    /// Whether each socket was accepted, by its inode.
    accepted: FxHashMap<u64, bool>,
    /// The kernel's socket tables are long on a busy server, so they are not read again before [`Self::expire`].
    is_fresh: bool,
}

impl Sockets {
    pub fn is_accepted(&mut self, pid: Pid, descriptor: i32) -> bool {
        let Ok(process) = Process::new(pid.0) else { return false };
        let Ok(FDTarget::Socket(inode)) = process.fd_from_fd(descriptor).map(|about| about.target) else {
            return false;
        };
        if !self.accepted.contains_key(&inode) && !std::mem::replace(&mut self.is_fresh, true) {
            self.accepted.insert(inode, false);
            for protocol in [Protocol::Tcp4, Protocol::Tcp6, Protocol::Unix] {
                for (inode, role) in socket_roles(pid, protocol) {
                    self.accepted.insert(inode, matches!(role, SocketRole::Serving(_)));
                }
            }
        }
        self.accepted.get(&inode) == Some(&true)
    }

    pub fn expire(&mut self) {
        self.is_fresh = false;
        if self.accepted.len() > MAX_SOCKETS {
            self.accepted.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;
    use crate::process::proc::own_pid;

    #[test]
    fn only_the_accepting_end_of_a_connection_is_the_server() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = UnixListener::bind(&path).unwrap();
        let tcp_client = TcpStream::connect(tcp.local_addr().unwrap()).unwrap();
        let local_client = UnixStream::connect(&path).unwrap();
        let (tcp_server, _) = tcp.accept().unwrap();
        let (local_server, _) = local.accept().unwrap();
        let descriptors = [
            tcp_server.as_raw_fd(),
            local_server.as_raw_fd(),
            tcp_client.as_raw_fd(),
            local_client.as_raw_fd(),
            -1,
        ];
        let found = descriptors.map(|at| Sockets::default().is_accepted(own_pid(), at));
        assert_eq!(found, [true, true, false, false, false]);
    }
}
