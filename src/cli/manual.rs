//! `stalltop completions` and `stalltop man`, both made from the definitions of the arguments.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

const ENDING: &str = r#".SH "EXIT STATUS"
0 on success, 1 if \-\-fail\-on\-regression tripped, and 2 for stalltop's own error.
record returns the status of a command that ended by itself.
.SH KEYS
On the screen, ? lists the keys and explains every figure, and q quits.
"#;

pub fn completions(mut command: Command, shell: Shell, out: &mut dyn Write) -> io::Result<()> {
    // It would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "stalltop", &mut script);
    out.write_all(&script)
}

/// One page, with a section for each subcommand.
pub fn page(command: Command, out: &mut dyn Write) -> io::Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let main = Man::new(command.clone());
    let parts = [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_description_section,
        Man::render_options_section,
    ];
    parts.iter().try_for_each(|render| render(&main, out))?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let (page, mut text) = (Man::new(subcommand.clone()), Vec::new());
        parts[2..].iter().try_for_each(|render| render(&page, &mut text))?;
        let text = String::from_utf8_lossy(&text).replace(".SH ", ".SS ");
        write!(out, ".SH \"STALLTOP {}\"\n{text}", subcommand.get_name().to_uppercase())?;
    }
    out.write_all(ENDING.as_bytes())
}
