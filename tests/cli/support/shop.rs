//! One program in each of four languages, on every version of its runtime that can be found.
//!
//! Its argument is a mode. `split` calls `spin` through three functions, for 60, 30 and 10% of its time. `library` keeps
//! its standard library busy. `threads` has a thread that sleeps, and several that compete for a lock. It prints `ready`,
//! and then a dot now and then, for as long as it runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Lab, Process, SOURCES, tool};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    Java,
    Python,
    Ruby,
    Node,
}

impl Language {
    pub const ALL: [Self; 4] = [Self::Java, Self::Python, Self::Ruby, Self::Node];

    fn program(self) -> &'static str {
        ["java", "python3", "ruby", "node"][self as usize]
    }

    pub fn file(self) -> &'static str {
        ["Shop.java", "shop.py", "shop.rb", "shop.js"][self as usize]
    }

    /// What stalltop calls a function of the program.
    pub fn frame(self, function: &str) -> String {
        match self {
            Self::Java => format!("Shop.{function}"),
            Self::Ruby => format!("Shop#{function}"),
            Self::Python | Self::Node => format!("{function} ({})", self.file()),
        }
    }

    /// The runtime on the path.
    pub fn usual(self) -> Option<Shop> {
        Some(Shop { language: self, runtime: tool(self.program())?, flags: "" })
    }

    /// That, the system's own, which is stripped, and the one in each folder of `RUNTIMES`. Ruby also comes with YJIT.
    pub fn versions(self) -> Vec<Shop> {
        let folders = env::var_os("RUNTIMES").into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
        let others = folders
            .map(|folder| folder.unwrap().path())
            .chain(["/usr".into()])
            .map(|folder| folder.join("bin").join(self.program()));
        let all = self.usual().map(|usual| usual.runtime).into_iter().chain(others);
        let runtimes = BTreeSet::from_iter(all.filter_map(|runtime| runtime.canonicalize().ok()));
        let mut shops = Vec::new();
        for runtime in runtimes {
            shops.push(Shop { language: self, runtime: runtime.clone(), flags: "" });
            if self == Self::Ruby && has_yjit(&runtime) {
                shops.push(Shop { language: self, runtime, flags: "--yjit" });
            }
        }
        shops
    }
}

fn has_yjit(ruby: &Path) -> bool {
    std::process::Command::new(ruby)
        .args(["--yjit", "--version"])
        .output()
        .is_ok_and(|output| super::text(&output.stdout).contains("+YJIT"))
}

#[derive(Clone, Debug)]
pub struct Shop {
    pub language: Language,
    pub runtime: PathBuf,
    pub flags: &'static str,
}

impl Shop {
    /// Puts the program into the lab, and returns the command that runs it.
    pub fn command(&self, lab: &Lab, mode: &str) -> String {
        let file = self.language.file();
        fs::copy(format!("{SOURCES}/{file}"), lab.path(file)).unwrap();
        let mut script = file;
        if self.language == Language::Java {
            // Every version runs the classes of Java 8.
            lab.build_once(
                "Shop.class",
                &format!("{} -nowarn --release 8 Shop.java", tool("javac").unwrap().display()),
            );
            script = "-cp . Shop";
        }
        format!("{} {} {script} {mode}", self.runtime.display(), self.flags)
    }

    pub fn start(&self, lab: &Lab, mode: &str) -> Process {
        let mut process = lab.spawn(lab.line(&self.command(lab, mode)));
        process.await_output("ready");
        process
    }
}
