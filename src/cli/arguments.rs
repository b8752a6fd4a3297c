//! stalltop's own arguments as they may be shown and saved, and `--keep-arguments`.

use std::path::Path;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::model::Text;
use crate::process::redact;

const KEEP_OPTION: &str = "keep-arguments";
/// The subcommands that record or import a command line or a load, and so take `--keep-arguments`.
const MASKING_SUBCOMMANDS: [&str; 9] =
    ["demo", "record", "watch", "view", "report", "export", "diff", "load", "bench"];
/// The values of these options are stalltop's own settings, which a snapshot shows anyway.
const UNMASKED_OPTIONS: [&str; 28] = [
    "-o",
    "--output",
    "-p",
    "--pid",
    "--cgroup",
    "--container",
    "-e",
    "--event",
    "--time",
    "--sampler",
    "--perf-scope",
    "--keep",
    "--cooldown",
    "--max-disk",
    "--push-every",
    "--tag",
    "--jit",
    "--counters",
    "--label",
    "--note",
    "--metric",
    "--color",
    "--cpus",
    "--on",
    "-X",
    "--method",
    "--grpc",
    "--debug-dir",
];

pub fn with_keep_option(command: Command) -> Command {
    let option = Arg::new(KEEP_OPTION)
        .long(KEEP_OPTION)
        .env("STALLTOP_KEEP_ARGUMENTS")
        .action(ArgAction::SetTrue)
        .value_parser(BoolishValueParser::new())
        .help_heading("Privacy")
        .help("Keep command lines, URLs and headers as typed, instead of masking their values");
    let add_option = |subcommand: Command| {
        if MASKING_SUBCOMMANDS.contains(&subcommand.get_name()) {
            subcommand.arg(option.clone())
        } else {
            subcommand
        }
    };
    command.mut_subcommands(add_option).arg(option)
}

pub fn apply_keep_option(matches: &ArgMatches) {
    let matches = matches.subcommand().map_or(matches, |(_, matches)| matches);
    if matches.try_get_one::<bool>(KEEP_OPTION).is_ok_and(|value| value == Some(&true)) {
        redact::keep_arguments();
    }
}

/// stalltop's own arguments, with their private values masked.
pub fn masked() -> Vec<String> {
    mask(&std::env::args_os().skip(1).map(|word| word.display().to_string()).collect::<Vec<_>>())
}

fn mask(words: &[String]) -> Vec<String> {
    let end = words.iter().position(|word| word == "--").map_or(words.len(), |at| at + 1);
    let (own, command) = words.split_at(end);
    let mut masked = Vec::new();
    // The option whose value is the next word, if there is one.
    let mut open_option = "";
    for (index, word) in own.iter().enumerate() {
        // clap has accepted these arguments, and it takes no value that begins with a dash.
        if word.starts_with('-') {
            let OptionWord { name, separator, value } = OptionWord::split(word);
            if value.is_empty() {
                masked.push(word.clone());
                open_option = name;
            } else {
                masked.push(format!("{name}{separator}{}", mask_value(name, value)));
                open_option = "";
            }
        } else if index == 0 {
            // This is the subcommand.
            masked.push(word.clone());
        } else {
            masked.push(mask_value(open_option, word));
            open_option = "";
        }
    }
    masked.extend(redact::command(command));
    masked
}

/// The parts of `--name=value`, `-n=value` or `-nvalue`. The separator and the value may be empty.
struct OptionWord<'a> {
    name: &'a str,
    separator: &'a str,
    value: &'a str,
}

impl<'a> OptionWord<'a> {
    fn split(word: &'a str) -> Self {
        let name_length = if word.starts_with("--") { word.find('=').unwrap_or(word.len()) } else { 2 };
        let (name, rest) = word.split_at_checked(name_length).unwrap_or((word, ""));
        match rest.strip_prefix('=') {
            Some(value) => Self { name, separator: "=", value },
            None => Self { name, separator: "", value: rest },
        }
    }
}

fn mask_value(option: &str, value: &str) -> String {
    let current_folder = Path::new("");
    match option {
        _ if UNMASKED_OPTIONS.contains(&option) => value.into(),
        "-H" | "--header" | "--push-header" => redact::header(value),
        "--cmd" => redact::script(value, current_folder),
        // The pattern is usually a program's name, so it is masked as the first argument of a command would be.
        "--name" => redact::command(&[option.into(), value.into()]).pop().unwrap_or_default(),
        // Any body may be a secret, even a plain number.
        "--body" => redact::value("secret", value, current_folder),
        _ => redact::value(option, value, current_folder),
    }
}

/// The command that runs this program as root with `arguments`.
pub fn under_sudo(arguments: &[String]) -> Text {
    // sudo has a PATH of its own, which does not include ~/.cargo/bin.
    let program = std::env::current_exe()
        .ok()
        .filter(|path| !path.starts_with("/usr/bin") && !path.starts_with("/usr/local/bin"));
    let program = program.map_or("stalltop".into(), |path| path.display().to_string());
    let words = ["sudo", &program].into_iter().chain(arguments.iter().map(String::as_str));
    shlex::try_join(words).unwrap_or_else(|_| "sudo stalltop".into()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_settings_stay_and_what_we_pass_on_is_masked() {
        for (line, expected) in [
            (
                "record -o new.stall -d5s --sampler=perf --name redis",
                "record -o new.stall -d5s --sampler=perf --name redis",
            ),
            (
                "-HX-Id:7 --header 'A: b' --body 1234 --body=b",
                "-HX-Id: *** --header A: *** --body *** --body=***",
            ),
            ("--load http://h/?a=b -- shop --label fast", "--load http://h/?a=*** -- shop --label ***"),
            (
                "bench --json --cmd './shop -x fast' --name 'shop a'",
                "bench --json --cmd ./shop -x *** --name ***",
            ),
        ] {
            assert_eq!(mask(&shlex::split(line).unwrap()).join(" "), expected);
        }
    }
}
