//! What the terminal can show, and the colour of each thing in it.
//!
//! Text is in the terminal's own colour or in a middle tone, and frames bring their own background,
//! so nothing depends on whether the terminal is dark or light.

use std::hash::{BuildHasher, Hash};

use clap::builder::BoolishValueParser;
use ratatui::buffer::Cell;
use ratatui::style::{Color, Modifier, Style};
use rustc_hash::FxBuildHasher;

use crate::model::Origin;
use crate::query::{FrameClass, RuntimeWork};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Colors {
    None,
    #[value(name = "16")]
    Basic,
    #[value(name = "256")]
    Indexed,
    #[value(name = "true")]
    True,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Screen")]
pub struct ScreenOptions {
    /// Colours to use [default: by NO_COLOR, COLORTERM and TERM]
    #[arg(long, value_enum, value_name = "DEPTH", env = "STALLTOP_COLOR")]
    color: Option<Colors>,
    /// Draw with ASCII characters only [default: unless the locale is UTF-8]
    #[arg(long, env = "STALLTOP_ASCII", value_parser = BoolishValueParser::new())]
    ascii: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Theme {
    pub colors: Colors,
    pub ascii: bool,
}

/// What a piece of text or a bar means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Faint,
    Border,
    Accent,
    Good,
    Warning,
    Bad,
    Kernel,
    Found,
}

impl Tone {
    /// The tone for a percentage where higher is worse.
    pub fn of_share(percent: f64) -> Self {
        match percent {
            ..10.0 => Self::Faint,
            ..50.0 => Self::Warning,
            _ => Self::Bad,
        }
    }
}

/// What the background of a flame's frame means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    Class(FrameClass),
    Found,
    /// The root, and the frames above the one that is zoomed into.
    Context,
    /// From -1, much smaller than in the baseline, to 1, much larger.
    Change(f64),
    /// The share of its time that is stalled, from 0 to 1.
    Stall(f64),
}

type Rgb = [u8; 3];

fn blend(from: Rgb, to: Rgb, part: f64) -> Rgb {
    std::array::from_fn(|at| (f64::from(from[at]) * (1.0 - part) + f64::from(to[at]) * part) as u8)
}

/// The nearest of the 240 colours that every 256-colour terminal defines alike.
fn indexed(rgb: Rgb) -> u8 {
    if rgb.iter().all(|channel| channel.abs_diff(rgb[0]) < 24) {
        return 232 + (rgb[1].saturating_sub(3) / 10).min(23);
    }
    let level = |channel: u8| if channel < 48 { 0 } else { (channel.max(75) - 35) / 40 };
    16 + 36 * level(rgb[0]) + 6 * level(rgb[1]) + level(rgb[2])
}

impl Theme {
    /// `variable` reads the environment.
    pub fn detect(options: &ScreenOptions, variable: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let term = variable("TERM").unwrap_or_default();
        // The console's usual fonts lack the partial blocks.
        let is_console = term == "linux" || term.starts_with("vt");
        let colors = match variable("COLORTERM").as_deref() {
            _ if variable("NO_COLOR").is_some() || term.starts_with("vt") => Colors::None,
            _ if is_console => Colors::Basic,
            Some("truecolor" | "24bit") => Colors::True,
            _ if term.ends_with("-direct") => Colors::True,
            _ if ["256", "kitty", "alacritty", "ghostty", "foot"].iter().any(|part| term.contains(part)) => {
                Colors::Indexed
            }
            _ => Colors::Basic,
        };
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable).unwrap_or_default();
        let is_utf8 = locale.to_lowercase().replace('-', "").contains("utf8");
        Self { colors: options.color.unwrap_or(colors), ascii: options.ascii || is_console || !is_utf8 }
    }

    fn color(self, rgb: Rgb, basic: Color) -> Color {
        match self.colors {
            Colors::None => Color::Reset,
            Colors::Basic => basic,
            Colors::Indexed => Color::Indexed(indexed(rgb)),
            Colors::True => Color::Rgb(rgb[0], rgb[1], rgb[2]),
        }
    }

    pub fn tone(self, tone: Tone) -> Style {
        let (rgb, basic) = match tone {
            Tone::Faint => ([132, 136, 146], Color::Reset),
            Tone::Border => ([98, 104, 118], Color::Reset),
            Tone::Accent => ([42, 161, 186], Color::Cyan),
            Tone::Good => ([72, 168, 96], Color::Green),
            Tone::Warning => ([204, 138, 22], Color::Yellow),
            Tone::Bad => ([226, 84, 84], Color::Red),
            Tone::Kernel => ([104, 132, 232], Color::Blue),
            Tone::Found => ([206, 84, 206], Color::Magenta),
        };
        let style = Style::new().fg(self.color(rgb, basic));
        match tone {
            Tone::Found => style.add_modifier(Modifier::BOLD | Modifier::UNDERLINED),
            Tone::Border if style.fg == Some(Color::Reset) => style.add_modifier(Modifier::DIM),
            _ => style,
        }
    }

    /// The symbol to draw a bar with. Squares keep rows apart, but need enough colours to tell the parts of a bar
    /// apart.
    pub fn bar_symbol(self, pattern: &str) -> &str {
        if self.has_shades() && pattern != " " { "■" } else { pattern }
    }

    /// Whether there are enough colours to tell things of the same shape apart.
    pub fn has_shades(self) -> bool {
        matches!(self.colors, Colors::Indexed | Colors::True) && !self.ascii
    }

    /// The style of the cursor. It uses reverse video, so it needs no colour and works on any background.
    pub fn selected(self) -> Style {
        Style::reset().add_modifier(Modifier::REVERSED | Modifier::BOLD)
    }

    /// Marks a cell of the selected row. With enough colours it gets a dark background, on which bars keep their own.
    pub fn highlight(self, cell: &mut Cell) {
        if matches!(self.colors, Colors::Indexed | Colors::True) {
            let is_plain = cell.fg == Color::Reset || Some(cell.fg) == self.tone(Tone::Faint).fg;
            let ink = if is_plain { self.color([240, 242, 246], Color::White) } else { cell.fg };
            cell.set_fg(ink).set_bg(self.color([52, 62, 84], Color::Black)).modifier |= Modifier::BOLD;
            return;
        }
        // In reverse video, a full block would look like a hole in the row.
        if cell.symbol() == "█" {
            cell.set_symbol("■");
        }
        cell.set_style(self.selected());
    }

    /// The style of a frame, and the character that pads its name. A hash of `name` picks the shade, so that it
    /// never changes.
    pub fn fill(self, fill: Fill, name: impl Hash) -> (Style, char) {
        const GREY: Rgb = [196, 198, 204];
        let shade = (FxBuildHasher.hash_one(name) % 251) as f64 / 250.0;
        let between = |from, to| blend(from, to, shade);
        let (rgb, basic, pattern) = match fill {
            Fill::Class(FrameClass::Code(Origin::Application | Origin::ManagedProgram)) => {
                (between([244, 140, 78], [250, 200, 96]), Color::Yellow, '─')
            }
            Fill::Class(FrameClass::Code(Origin::Library)) => {
                (between([92, 190, 184], [150, 214, 204]), Color::Cyan, '·')
            }
            Fill::Class(FrameClass::Code(Origin::Kernel)) => {
                (between([130, 156, 240], [176, 184, 250]), Color::Blue, '▒')
            }
            Fill::Class(FrameClass::Code(Origin::Jit | Origin::ManagedPackage)) => {
                (between([120, 196, 96], [184, 220, 110]), Color::Green, '+')
            }
            Fill::Class(FrameClass::Code(
                Origin::Interpreter | Origin::Interpreted | Origin::ManagedRuntime,
            )) => (between([190, 204, 150], [222, 228, 170]), Color::Green, '~'),
            Fill::Class(FrameClass::RuntimeWork(RuntimeWork::Gc)) => {
                (between([232, 120, 124], [244, 164, 160]), Color::Red, '%')
            }
            Fill::Class(FrameClass::RuntimeWork(RuntimeWork::Compiler)) => {
                (between([190, 150, 124], [214, 182, 156]), Color::Red, '=')
            }
            Fill::Class(FrameClass::Wait) => (between([184, 150, 232], [208, 182, 244]), Color::Magenta, 'z'),
            Fill::Class(FrameClass::Code(Origin::Marker)) | Fill::Context => {
                ([160, 164, 174], Color::Gray, '░')
            }
            Fill::Stall(part @ ..0.25) => {
                (blend([126, 200, 140], [206, 214, 116], part * 4.0), Color::Green, '·')
            }
            Fill::Stall(part @ ..0.5) => {
                (blend([226, 214, 108], [246, 180, 90], part * 4.0 - 1.0), Color::Yellow, '+')
            }
            Fill::Stall(part) => {
                (blend([246, 150, 88], [240, 84, 84], (part * 2.0 - 1.0).min(1.0)), Color::Red, '#')
            }
            Fill::Found => ([240, 120, 232], Color::Magenta, '*'),
            Fill::Change(by) if by > 0.1 => (blend(GREY, [246, 92, 84], by.min(1.0)), Color::Red, '+'),
            Fill::Change(by) if by < -0.1 => (blend(GREY, [84, 156, 246], (-by).min(1.0)), Color::Cyan, '-'),
            Fill::Change(_) => (between([178, 181, 190], [210, 212, 218]), Color::Gray, '·'),
        };
        let ink = if matches!(basic, Color::Blue | Color::Red | Color::Magenta) {
            Color::White
        } else {
            Color::Black
        };
        let style = Style::reset().fg(self.color([22, 22, 26], ink)).bg(self.color(rgb, basic));
        // There are more classes than basic colours.
        let shares_colour = self.colors == Colors::Basic && matches!(pattern, '~' | '=' | 'z');
        (style, if self.colors == Colors::None || shares_colour { pattern } else { ' ' })
    }
}

/// Stands in for `symbol` on a terminal that has only ASCII.
pub fn ascii(symbol: &str) -> &str {
    match symbol {
        _ if symbol.is_ascii() => symbol,
        "─" | "▄" => "-",
        "│" | "▏" | "┃" => "|",
        "╭" | "╮" | "╰" | "╯" | "┬" | "▆" => "+",
        "█" | "■" => "#",
        "▓" => "%",
        "▒" | "▅" => "=",
        "░" | "▃" => ":",
        "·" | "…" | "▂" => ".",
        "▁" => "_",
        "▇" | "●" => "*",
        "▶" | "→" => ">",
        "←" => "<",
        "↑" | "▲" => "^",
        "↓" | "▼" => "v",
        "µ" => "u",
        _ => "?",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_decides_unless_a_flag_does() {
        let detect = |options: &ScreenOptions, environment: &str| {
            let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
            let theme = Theme::detect(options, |name| Some(pairs().find(|pair| pair.0 == name)?.1.into()));
            (theme.colors, theme.ascii)
        };
        for (environment, expected) in [
            ("TERM=xterm-256color COLORTERM=truecolor LANG=en_US.UTF-8", (Colors::True, false)),
            ("TERM=tmux-256color LANG=C.utf8 NO_COLOR=", (Colors::Indexed, false)),
            ("TERM=xterm-256color LANG=C.UTF-8 NO_COLOR=1", (Colors::None, false)),
            ("TERM=linux COLORTERM=truecolor LANG=C.UTF-8", (Colors::Basic, true)),
            ("TERM=screen LC_ALL=C LANG=C.UTF-8", (Colors::Basic, true)),
            ("TERM=vt100", (Colors::None, true)),
        ] {
            assert_eq!(detect(&ScreenOptions::default(), environment), expected, "{environment}");
        }
        let flags = ScreenOptions { color: Some(Colors::Indexed), ascii: true };
        assert_eq!(detect(&flags, "NO_COLOR=1 LANG=C.UTF-8"), (Colors::Indexed, true));
    }

    #[test]
    fn each_kind_of_frame_looks_different_at_every_depth() {
        let origins = [
            Origin::Application,
            Origin::Library,
            Origin::Kernel,
            Origin::Jit,
            Origin::Interpreter,
            Origin::Marker,
        ];
        for colors in [Colors::None, Colors::Basic, Colors::Indexed, Colors::True] {
            let fills = origins
                .map(FrameClass::Code)
                .into_iter()
                .chain(RuntimeWork::ALL.map(FrameClass::RuntimeWork))
                .map(Fill::Class)
                .chain([Fill::Found]);
            let looks: std::collections::HashSet<_> =
                fills.map(|fill| Theme { colors, ascii: false }.fill(fill, "main")).collect();
            assert_eq!(looks.len(), origins.len() + 3, "{colors:?}");
        }
    }

    #[test]
    fn coloured_text_is_readable_on_black_and_on_white() {
        let theme = Theme { colors: Colors::True, ascii: false };
        for tone in
            [Tone::Faint, Tone::Accent, Tone::Good, Tone::Warning, Tone::Bad, Tone::Kernel, Tone::Found]
        {
            let Some(Color::Rgb(red, green, blue)) = theme.tone(tone).fg else { panic!("{tone:?}") };
            let linear = |channel: u8| (f64::from(channel) / 255.0).powf(2.2);
            let light = 0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue) + 0.05;
            assert!(light / 0.05 > 4.5 && 1.05 / light > 2.8, "{tone:?}");
        }
    }
}
