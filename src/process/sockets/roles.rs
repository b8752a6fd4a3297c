//! Reads the kernel's tables of sockets, and tells which sockets serve clients and which call a server.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;

use procfs::net::{TcpNetEntry, TcpState, UdpNetEntry, UnixNetEntry};
use procfs::process::Process;
use rustc_hash::{FxHashMap, FxHashSet};

use super::sock_diag::{self, InetSocket, UnixSocket};
use crate::model::{Pid, Text};
use crate::process::proc;

#[derive(Clone, Debug, PartialEq)]
pub enum SocketRole {
    /// The socket listens on this port or path, or was accepted there. A client's own address is never kept.
    Serving(Text),
    /// The socket is connected to the server at this address or path.
    Calling(Text),
    /// It is one of a pair without names, for example.
    Unnamed,
}

/// Each of these has a table of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Tcp4,
    Tcp6,
    Udp4,
    Udp6,
    Unix,
}

impl Protocol {
    /// The protocol of the socket behind a descriptor's `link` in /proc.
    pub fn of(link: &str) -> Option<Self> {
        let mut name = [0; 32];
        let length = rustix::fs::getxattr(link, "system.sockprotoname", &mut name[..]).ok()?;
        match name[..length].strip_suffix(b"\0")? {
            b"TCP" => Some(Self::Tcp4),
            b"TCPv6" => Some(Self::Tcp6),
            b"UDP" => Some(Self::Udp4),
            b"UDPv6" => Some(Self::Udp6),
            b"UNIX" | b"UNIX-STREAM" => Some(Self::Unix),
            _ => None,
        }
    }
}

fn shares_our_network(pid: Pid) -> bool {
    let [theirs, ours] = [pid, proc::own_pid()].map(|pid| fs::read_link(format!("/proc/{pid}/ns/net")).ok());
    theirs == ours
}

/// The ports that the kernel gives to outgoing connections in our own network namespace.
fn outgoing_ports() -> Option<RangeInclusive<u16>> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let (first, last) = range.trim().split_once('\t')?;
    Some(first.parse().ok()?..=last.parse().ok()?)
}

/// A connection on a port outside of `outgoing` was accepted, even if its listener has been closed since.
fn inet_roles(sockets: &[InetSocket], outgoing: &RangeInclusive<u16>) -> Vec<(u64, SocketRole)> {
    let listening = sockets.iter().filter(|socket| socket.is_listening);
    let ports: FxHashSet<u16> = listening.map(|socket| socket.local.port()).collect();
    let role = |socket: &InetSocket| {
        let port = socket.local.port();
        if ports.contains(&port) || !outgoing.contains(&port) {
            SocketRole::Serving(format!(":{port}").into())
        } else {
            let peer = SocketAddr::new(socket.remote.ip().to_canonical(), socket.remote.port());
            SocketRole::Calling(peer.to_string().into())
        }
    };
    sockets.iter().map(|socket| (socket.inode, role(socket))).collect()
}

/// Of a Unix connection's two ends, only the accepting one has the path.
fn unix_roles(sockets: &[UnixSocket]) -> Vec<(u64, SocketRole)> {
    let mut paths = FxHashMap::default();
    for socket in sockets {
        let Some(path) = &socket.path else { continue };
        // An abstract name begins with a NUL, and a path ends with one.
        let name = match path.strip_prefix(b"\0") {
            Some(name) => [b"@", name].concat(),
            None => path.strip_suffix(b"\0").unwrap_or(path).into(),
        };
        paths.insert(socket.inode, Text::from_bytes(&name));
    }
    let role =
        |socket: &UnixSocket| match (paths.get(&socket.inode), socket.peer.and_then(|peer| paths.get(&peer)))
        {
            (Some(own), _) => SocketRole::Serving(own.clone()),
            (None, Some(peer)) => SocketRole::Calling(peer.clone()),
            (None, None) => SocketRole::Unnamed,
        };
    sockets.iter().map(|socket| (socket.inode, role(socket))).collect()
}

fn from_tcp(entry: TcpNetEntry) -> InetSocket {
    let is_listening = entry.state == TcpState::Listen;
    InetSocket { inode: entry.inode, local: entry.local_address, remote: entry.remote_address, is_listening }
}

fn from_udp(entry: UdpNetEntry) -> InetSocket {
    let is_listening = entry.remote_address.port() == 0;
    InetSocket { inode: entry.inode, local: entry.local_address, remote: entry.remote_address, is_listening }
}

fn from_unix(entry: UnixNetEntry) -> UnixSocket {
    UnixSocket {
        inode: entry.inode,
        path: entry.path.map(|path| path.into_os_string().into_vec()),
        peer: None,
    }
}

/// The inode and the role of every socket of one protocol in the network namespace of `pid`. That takes from half a
/// millisecond to many on a busy server. Only /proc shows another namespace than ours.
pub fn socket_roles(pid: Pid, protocol: Protocol) -> Vec<(u64, SocketRole)> {
    let Ok(process) = Process::new(pid.0) else { return Vec::new() };
    let is_ours = shares_our_network(pid);
    let listed = match protocol {
        Protocol::Unix => {
            let from_proc = || process.unix().into_iter().flatten().map(from_unix).collect();
            return unix_roles(&is_ours.then(sock_diag::unix_sockets).flatten().unwrap_or_else(from_proc));
        }
        Protocol::Tcp4 if is_ours => sock_diag::tcp_sockets(Ipv4Addr::UNSPECIFIED.into()),
        Protocol::Tcp6 if is_ours => sock_diag::tcp_sockets(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    };
    let sockets = listed.unwrap_or_else(|| match protocol {
        Protocol::Tcp4 => process.tcp().into_iter().flatten().map(from_tcp).collect(),
        Protocol::Tcp6 => process.tcp6().into_iter().flatten().map(from_tcp).collect(),
        Protocol::Udp4 => process.udp().into_iter().flatten().map(from_udp).collect(),
        _ => process.udp6().into_iter().flatten().map(from_udp).collect(),
    });
    inet_roles(&sockets, &is_ours.then(outgoing_ports).flatten().unwrap_or(0..=u16::MAX))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::{AsFd, AsRawFd};
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    fn role(socket: &impl AsFd) -> SocketRole {
        let inode = rustix::fs::fstat(socket).unwrap().st_ino;
        let protocol = Protocol::of(&format!("/proc/self/fd/{}", socket.as_fd().as_raw_fd())).unwrap();
        socket_roles(proc::own_pid(), protocol).into_iter().find(|found| found.0 == inode).unwrap().1
    }

    #[test]
    fn a_client_has_its_servers_address_and_a_server_only_its_own_port() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap();
        let (server, _) = listener.accept().unwrap();
        let serving = SocketRole::Serving(format!(":{}", address.port()).into());
        assert_eq!([role(&listener), role(&server)], [serving.clone(), serving]);
        assert_eq!(role(&client), SocketRole::Calling(address.to_string().into()));
    }

    #[test]
    fn an_accepted_unix_socket_has_its_path_and_a_pair_has_none() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let _client = UnixStream::connect(&path).unwrap();
        let (server, _) = listener.accept().unwrap();
        assert_eq!(role(&server), SocketRole::Serving(path.to_str().unwrap().into()));
        assert_eq!(role(&UnixStream::pair().unwrap().0), SocketRole::Unnamed);
    }

    #[test]
    fn a_unix_client_has_the_path_of_the_other_end() {
        let server = UnixSocket { inode: 1, path: Some(b"\0shop".into()), peer: Some(2) };
        let client = UnixSocket { inode: 2, path: None, peer: Some(1) };
        assert_eq!(unix_roles(&[server, client])[1], (2, SocketRole::Calling("@shop".into())));
    }

    #[test]
    fn a_connection_that_has_outlived_its_listener_keeps_no_clients_address() {
        let [local, remote] = ["10.0.0.1:80", "203.0.113.9:40000"].map(|address| address.parse().unwrap());
        let socket = InetSocket { inode: 1, local, remote, is_listening: false };
        assert_eq!(inet_roles(&[socket], &(32768..=60999)), [(1, SocketRole::Serving(":80".into()))]);
    }
}
