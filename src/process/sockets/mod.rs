//! Tells what a target's sockets are for: serving its clients, or calling its backends.

mod accepted;
mod backends;
mod roles;
mod sock_diag;

pub use self::accepted::Sockets;
pub use self::backends::backends;
pub use self::roles::{Protocol, SocketRole, socket_roles};
