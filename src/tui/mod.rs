//! The screen. Input changes a [`state::State`] in `update`, and `frame` draws that state; both are
//! pure, so whole screens are tested without a terminal. Only `run`, `browse` and `terminal` do I/O.
//!
//! May import everything but `cli`.

mod browse;
mod canvas;
mod data;
mod effect;
mod export;
mod frame;
mod header;
mod keymap;
mod machine;
mod menu;
mod notes;
mod run;
mod snapshot_list;
mod state;
mod terminal;
mod theme;
mod update;
mod views;
mod widgets;

pub use browse::{browse_folder, browse_machine};
pub use machine::Choice;
pub use run::{Outcome, live, view};
pub use terminal::Screen;
pub use theme::ScreenOptions;

#[cfg(test)]
mod tests;
