//! Adds options to a command, so that the runtimes which it starts name their code.
//!
//! The options of Node, Python and Ruby change how the program runs, so they are added only under `--jit on`.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::{ALL, Facts, MAP_FOLDER, detect};
use crate::model::Text;
use crate::process::Launch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Jit {
    /// Only for a launched java that cannot be read from outside
    #[default]
    Auto,
    /// For all four and behind wrappers, which changes their speed; also ask an attached JVM for its names
    On,
    /// Never
    Off,
}

/// What stalltop has added to a command: arguments, and variables as `NAME='OPTIONS'`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddedOptions(Vec<String>);

impl AddedOptions {
    /// The name under which a snapshot's settings hold them.
    pub const SETTING: &str = "added-options";

    pub fn merge(&mut self, other: Self) {
        let new: Vec<String> = other.0.into_iter().filter(|options| !self.0.contains(options)).collect();
        self.0.extend(new);
    }

    pub fn setting(&self) -> Option<String> {
        (!self.0.is_empty()).then(|| self.0.join(" "))
    }

    pub fn notice(&self) -> Option<Text> {
        self.setting().map(|options| format!("added to name the runtime's code: {options}").into())
    }
}

/// Adds what `jit` allows. Our options come before the user's own, so that theirs win.
pub fn add_options(launch: &mut Launch, jit: Jit) -> AddedOptions {
    let mut added = AddedOptions::default();
    if jit == Jit::Off {
        return added;
    }
    let file_name = Path::new(&launch.program).file_name().unwrap_or_default();
    let launched = detect(&file_name.to_string_lossy()).map(|runtime| runtime.facts().language);
    let arguments: Vec<String> = launch.arguments.iter().map(|word| word.display().to_string()).collect();
    for runtime in ALL {
        let facts = runtime.facts();
        runtime.add_options(&mut Launcher {
            launch,
            may_change_speed: jit == Jit::On,
            is_command: launched == Some(facts.language),
            facts,
            arguments_ask_for_map: facts.asks_for_map(&arguments),
            added: &mut added,
        });
    }
    added
}

/// A command that is about to be launched, as one runtime sees it.
pub struct Launcher<'a> {
    pub(super) launch: &'a mut Launch,
    /// The user has agreed to options that change how the program runs, also behind wrappers.
    pub(super) may_change_speed: bool,
    /// The command is this runtime itself, and not a wrapper or another program.
    pub(super) is_command: bool,
    facts: &'static Facts,
    arguments_ask_for_map: bool,
    added: &'a mut AddedOptions,
}

impl Launcher<'_> {
    pub(super) fn add_arguments(&mut self, options: &str) {
        self.launch.arguments.splice(0..0, options.split_whitespace().map(OsString::from));
        self.added.0.push(options.into());
    }

    /// A variable also reaches the runtimes that a wrapper such as `mvn` or `npm` starts.
    pub(super) fn add_to_variable(&mut self, options: &str) {
        if !self.variables_ask_for_map() {
            self.launch.leftovers.runtimes.push(self.facts.language.into());
            self.launch.leftovers.command_map |= self.is_command && !self.arguments_ask_for_map;
        }
        let name = self.facts.variables[0];
        let values: Vec<OsString> = std::iter::once(options.into()).chain(self.variable(name)).collect();
        self.launch.environment.push((name.into(), values.join(" ".as_ref())));
        self.added.0.push(format!("{name}='{options}'"));
    }

    /// The value that the command would get.
    pub(super) fn variable(&self, name: &str) -> Option<OsString> {
        let given = self.launch.environment.iter().rfind(|(given, _)| given == name);
        given.map(|(_, value)| value.clone()).or_else(|| env::var_os(name))
    }

    fn variables_ask_for_map(&self) -> bool {
        let values = self.facts.variables.iter().filter_map(|name| self.variable(name));
        self.facts.asks_for_map(&Vec::from_iter(values.map(|value| value.display().to_string())))
    }

    /// The map is then the user's own, and stays when the command has ended.
    pub(super) fn user_asks_for_map(&self) -> bool {
        self.arguments_ask_for_map || self.variables_ask_for_map()
    }

    /// Whether the command's user can make files in `folder`.
    pub(super) fn can_write(&self, folder: &Path) -> bool {
        let check = || Ok(accessat(CWD, folder, Access::WRITE_OK, AtFlags::EACCESS)?);
        self.launch.identity().map_or_else(check, |identity| identity.run(check)).is_ok()
    }

    pub(super) fn can_write_map(&self) -> bool {
        self.can_write(MAP_FOLDER.as_ref())
    }
}

/// The first two numbers after `label`.
pub fn parse_version(text: &str, label: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split_once(label)?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    let major = numbers.next()?.ok()?;
    let minor = numbers.next().and_then(Result::ok).unwrap_or(0);
    Some((major, minor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_node_python_ruby_and_wrappers_get_nothing() {
        for program in ["node", "python3", "ruby", "sh"] {
            let mut launch = Launch { program: program.into(), ..Launch::default() };
            assert_eq!(add_options(&mut launch, Jit::Auto), AddedOptions::default(), "{program}");
            assert!(launch.arguments.is_empty() && launch.environment.is_empty(), "{program}");
        }
    }
}
