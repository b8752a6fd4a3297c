//! Time off the CPU: by what was waited for, by who was, and by thread state.

mod awaited;
mod deadlocks;
mod spinners;
mod states;
mod status;

pub use self::awaited::{Awaited, Contention, Holder, awaited, blocked_by};
pub use self::deadlocks::{DeadlockedThread, deadlocks};
pub use self::spinners::spinners;
pub use self::states::{ThreadStates, is_beneath_reader};
pub use self::status::ThreadStatus;
