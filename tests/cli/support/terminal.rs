//! stalltop in a pseudo-terminal, seen through a terminal emulator.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use super::{Lab, Process, Profile, is_running, text, tool, until};

/// Fields drop in this order, so that a process never waits for a reader that is gone.
pub struct Terminal {
    master: File,
    pub process: Process,
    emulator: vt100::Parser,
    /// Every byte that was written to the terminal.
    pub raw: Vec<u8>,
    modes_before: String,
}

fn side(cells: u16) -> std::num::NonZero<u16> {
    cells.try_into().unwrap()
}

fn modes(terminal: &File) -> String {
    format!("{:?}", tcgetattr(terminal).unwrap())
}

fn set_size(terminal: &File, columns: u16, rows: u16) {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

impl Terminal {
    /// Runs stalltop in an xterm of 80x24.
    pub fn open(lab: &Lab, arguments: &str) -> Self {
        Self::xterm(lab, lab.stalltop(arguments))
    }

    /// Runs `command` with the variables of a terminal that has 256 colours and UTF-8.
    pub fn xterm(lab: &Lab, mut command: Command) -> Self {
        command.envs([("TERM", "xterm-256color"), ("LANG", "C.UTF-8")]);
        Self::run(lab, command)
    }

    /// Runs an interactive bash that has the terminal as its controlling one. `$STALLTOP` is stalltop's path.
    pub fn with_shell(lab: &Lab) -> Option<Self> {
        // A test run in the background of a script ignores Ctrl-C, and the shell would pass that on.
        let shell = format!(
            "--wait --ctty env --default-signal {} --norc --noediting +o history",
            tool("bash")?.display()
        );
        let mut command = lab.command(tool("setsid")?, &shell);
        command.env("PS1", "shell> ");
        command.env("STALLTOP", lab.stalltop("").get_program());
        let mut terminal = Self::xterm(lab, command);
        terminal.shows(&["shell>"]);
        Some(terminal)
    }

    pub fn run(lab: &Lab, mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        command.stdin(slave()).stdout(slave()).stderr(slave());
        fcntl_setfl(&master, OFlags::NONBLOCK).unwrap();
        set_size(&master, 80, 24);
        let modes_before = modes(&master);
        let emulator = vt100::Parser::new(side(24), side(80), 0);
        Self { master, process: lab.spawn(command), emulator, raw: Vec::new(), modes_before }
    }

    pub fn screen(&mut self) -> &vt100::Screen {
        let seen = self.raw.len();
        // The read ends in an error once nothing more is there.
        let _ = self.master.read_to_end(&mut self.raw);
        self.emulator.process(&self.raw[seen..]);
        self.emulator.screen()
    }

    /// Waits until the screen has all `words`, and none of those that start with `!`.
    #[track_caller]
    pub fn shows(&mut self, words: &[&str]) -> String {
        until(|| {
            let screen = self.screen().contents();
            let holds = |word: &&str| {
                word.strip_prefix('!').map_or(screen.contains(word), |word| !screen.contains(word))
            };
            if words.iter().all(holds) { Ok(screen) } else { Err(format!("{words:?} in\n{screen}")) }
        })
    }

    /// Searches, and waits until `function` has a share of the flame.
    #[track_caller]
    pub fn finds(&mut self, function: &str) {
        self.press(&format!("/{function}\r")).shows(&[&format!("{function} matches"), "!matches 0.0%"]);
    }

    /// Presses `s`, and reads the snapshot, which must be the lab's only one.
    #[track_caller]
    pub fn save(&mut self, lab: &Lab) -> Profile {
        self.press("s").shows(&["saved"]);
        let [file] = &lab.snapshots()[..] else { panic!("{:?}", lab.snapshots()) };
        lab.profile(file)
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// The milliseconds until a key changes the screen. A frame is written at once.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn answer(&mut self, key: char) -> f64 {
        std::thread::sleep(Duration::from_millis(50));
        self.screen();
        let seen = self.raw.len();
        let start = Instant::now();
        self.press(&key.to_string());
        while self.raw.len() == seen {
            assert!(start.elapsed().as_secs() < 5, "{key:?} changed nothing");
            std::thread::sleep(Duration::from_micros(100));
            self.screen();
        }
        start.elapsed().as_secs_f64() * 1e3
    }

    pub fn resize(&mut self, columns: u16, rows: u16) -> &mut Self {
        self.emulator.screen_mut().set_size(side(rows), side(columns));
        set_size(&self.master, columns, rows);
        self.process.signal(Signal::WINCH);
        self
    }

    /// Waits for the end, and checks that the terminal is as it was found.
    #[track_caller]
    pub fn finish(&mut self) -> ExitStatus {
        until(|| {
            let screen = self.screen().contents();
            if is_running(self.process.id()) { Err(format!("the end of\n{screen}")) } else { Ok(()) }
        });
        let screen = self.screen();
        let is_plain = !screen.alternate_screen()
            && !screen.hide_cursor()
            && screen.mouse_protocol_mode() == Default::default();
        assert!(is_plain, "{:?}", text(&self.raw));
        assert_eq!(modes(&self.master), self.modes_before);
        self.process.wait()
    }

    /// Whether the terminal has the modes and the screen that it had before stalltop started.
    pub fn is_as_found(&mut self) -> bool {
        !self.screen().alternate_screen() && modes(&self.master) == self.modes_before
    }

    /// Closes the terminal, as a dropped connection does.
    pub fn hang_up(self) -> Process {
        self.process
    }
}
