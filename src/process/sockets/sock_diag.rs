//! Asks the kernel about the sockets of our own network namespace over netlink, as `ss` does. See sock_diag(7).

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use procfs::net::TcpNetEntry;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::model::{Fields, Nanos};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_BYTES: u32 = 16;
/// The kernel puts no more into one reply to a dump.
const REPLY_BYTES: usize = 32 << 10;
const INET_DIAG_INFO: u16 = 2;
/// The offset of `tcpi_last_data_sent` in `tcp_info`.
const LAST_SENT_OFFSET: usize = 44;
const TCP_TIME_WAIT: u8 = 6;
const TCP_LISTEN: u8 = 10;
const UNIX_DIAG_NAME: u16 = 0;
const UNIX_DIAG_PEER: u16 = 2;

pub struct InetSocket {
    pub inode: u64,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub is_listening: bool,
}

pub struct UnixSocket {
    pub inode: u64,
    pub path: Option<Vec<u8>>,
    /// The inode of the other end.
    pub peer: Option<u64>,
}

fn address_bytes(address: SocketAddr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(address) => [&address.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// An `inet_diag_req_v2` for the TCP sockets in `states`, which has a bit for each.
fn tcp_request(local: SocketAddr, remote: SocketAddr, extensions: u8, states: u32) -> Vec<u8> {
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let any_interface = [0; 4];
    let any_cookie = [0xff; 8];
    [
        &[family as u8, libc::IPPROTO_TCP as u8, extensions, 0][..],
        &states.to_ne_bytes(),
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &address_bytes(local),
        &address_bytes(remote),
        &any_interface,
        &any_cookie,
    ]
    .concat()
}

/// Returns the socket from which the reply can be read. The kernel has answered by then.
fn send(flags: i32, request: &[u8]) -> Option<OwnedFd> {
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)
            .ok()?;
    let sequence_and_sender = [0; 8];
    let message = [
        &(HEADER_BYTES + request.len() as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
        &sequence_and_sender,
        request,
    ];
    rustix::net::send(&kernel, &message.concat(), SendFlags::empty()).ok()?;
    Some(kernel)
}

/// Asks for all sockets that match `request`, and parses the message about each.
fn dump<T>(request: &[u8], parse: impl Fn(Fields) -> Option<T>) -> Option<Vec<T>> {
    let kernel = send(libc::NLM_F_DUMP, request)?;
    let mut sockets = Vec::new();
    let mut reply = vec![0; REPLY_BYTES];
    loop {
        let (length, _) = rustix::net::recv(&kernel, &mut reply[..], RecvFlags::DONTWAIT).ok()?;
        let mut messages = Fields(&reply[..length]);
        while let Some(length) = messages.u32() {
            let kind = messages.u16()?;
            let _flags_sequence_and_sender = messages.bytes(10)?;
            let mut body = Fields(messages.bytes(length.checked_sub(HEADER_BYTES)?.into())?);
            if kind != SOCK_DIAG_BY_FAMILY {
                // A kernel without the module for this family ends the dump with an error number.
                return (i32::from(kind) == libc::NLMSG_DONE && body.u32() == Some(0)).then_some(sockets);
            }
            sockets.extend(parse(body));
        }
    }
}

/// The kind and the value of each attribute at the end of a message.
fn attributes(mut fields: Fields<'_>) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = u64::from(fields.u16()?.checked_sub(4)?);
        let kind = fields.u16()?;
        Some((kind, &fields.bytes(length.next_multiple_of(4))?[..length as usize]))
    })
}

/// Takes an `inet_diag_msg` off the front of `fields`.
fn inet_socket(fields: &mut Fields) -> Option<InetSocket> {
    let &[family, state, _timer, _retransmits] = fields.bytes(4)? else { return None };
    let local_port = fields.u16()?.swap_bytes();
    let remote_port = fields.u16()?.swap_bytes();
    let mut address = |port| {
        let bytes: [u8; 16] = fields.bytes(16)?.try_into().ok()?;
        let ip = if i32::from(family) == libc::AF_INET {
            IpAddr::from(*bytes.first_chunk::<4>()?)
        } else {
            IpAddr::from(bytes)
        };
        Some(SocketAddr::new(ip, port))
    };
    let local = address(local_port)?;
    let remote = address(remote_port)?;
    let _interface_cookie_queues_and_user = fields.bytes(28)?;
    Some(InetSocket { inode: fields.u32()?.into(), local, remote, is_listening: state == TCP_LISTEN })
}

/// The TCP sockets of the family of `any_address`. Unlike /proc, this can leave out the closed ones, of which a busy
/// client has tens of thousands.
pub fn tcp_sockets(any_address: IpAddr) -> Option<Vec<InetSocket>> {
    let any = SocketAddr::new(any_address, 0);
    dump(&tcp_request(any, any, 0, !(1 << TCP_TIME_WAIT)), |mut message| inet_socket(&mut message))
}

pub fn unix_sockets() -> Option<Vec<UnixSocket>> {
    let any_state = [0xff; 4];
    let any_inode = [0; 4];
    let shown: u32 = 1 << UNIX_DIAG_NAME | 1 << UNIX_DIAG_PEER;
    let any_cookie = [0xff; 8];
    let request =
        [&[libc::AF_UNIX as u8, 0, 0, 0][..], &any_state, &any_inode, &shown.to_ne_bytes(), &any_cookie];
    dump(&request.concat(), |mut message| {
        let _family_type_and_state = message.u32()?;
        let mut socket = UnixSocket { inode: message.u32()?.into(), path: None, peer: None };
        let _cookie = message.u64()?;
        for (kind, value) in attributes(message) {
            match kind {
                UNIX_DIAG_NAME => socket.path = Some(value.into()),
                UNIX_DIAG_PEER => socket.peer = Fields(value).u32().map(u64::from),
                _ => {}
            }
        }
        Some(socket)
    })
}

/// How long ago the socket last sent data, or was connected. It is `None` for a socket in another network namespace.
pub fn time_since_send(socket: &TcpNetEntry) -> Option<Nanos> {
    let request =
        tcp_request(socket.local_address, socket.remote_address, 1 << (INET_DIAG_INFO - 1), u32::MAX);
    let mut reply = [0; 2048];
    let (length, _) = rustix::net::recv(send(0, &request)?, &mut reply, RecvFlags::DONTWAIT).ok()?;
    let mut message = Fields(reply[..length].get(HEADER_BYTES as usize..)?);
    inet_socket(&mut message).filter(|found| found.inode == socket.inode)?;
    let (_, info) = attributes(message).find(|&(kind, _)| kind == INET_DIAG_INFO)?;
    Some(Nanos::millis(Fields(info.get(LAST_SENT_OFFSET..)?).u32()?.into()))
}
