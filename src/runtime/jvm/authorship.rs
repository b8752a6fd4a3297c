//! Tells a Java program's own classes from those of its libraries and of the JDK, by their names.

use crate::model::{Function, Origin};

const JDK_PACKAGES: [&str; 6] = ["java.", "javax.", "jdk.", "sun.", "com.sun.", "org.graalvm."];
/// Published libraries nearly all have names that begin so.
#[rustfmt::skip]
const LIBRARY_PACKAGES: [&str; 20] = [
    "org.", "io.", "net.", "jakarta.", "scala.", "kotlin.", "kotlinx.", "clojure.", "groovy.", "akka.", "reactor.", "okhttp3.", "okio.",
    "ch.qos.", "com.google.", "com.fasterxml.", "com.zaxxer.", "com.mysql.", "com.amazonaws.", "software.amazon.",
];

#[derive(Default)]
pub struct Authorship {
    /// The main class's organisation, such as `org.example.`. Its classes are the program's own, whatever it is.
    own_packages: Option<String>,
}

/// The first two parts of the name of a class that has a package of at least two.
fn organisation(class: &str) -> Option<&str> {
    let (second_dot, _) = class.match_indices('.').nth(1)?;
    Some(&class[..=second_dot])
}

impl Authorship {
    /// `command` is the main class or the jar file, and then the program's arguments.
    pub fn of_command(command: &str) -> Self {
        let main =
            command.split(' ').next().filter(|main| !main.ends_with(".jar") && !main.ends_with(".war"));
        // A module's name may come first. Spring Boot's launcher is the main class of every program that it packs.
        let main = main
            .and_then(|main| main.rsplit('/').next())
            .filter(|main| !main.starts_with("org.springframework."));
        Self { own_packages: main.and_then(organisation).map(String::from) }
    }

    pub fn function(&self, class: &str, method: &str) -> Function {
        let is_among = |packages: &[&str]| packages.iter().any(|package| class.starts_with(package));
        let is_own = self.own_packages.as_ref().is_some_and(|own| class.starts_with(own));
        let (origin, module) = if is_among(&JDK_PACKAGES) {
            (Origin::ManagedRuntime, "JDK")
        } else if is_among(&LIBRARY_PACKAGES) && !is_own {
            (
                Origin::ManagedPackage,
                organisation(class).or(class.split('.').next()).unwrap_or(class).trim_end_matches('.'),
            )
        } else {
            (Origin::ManagedProgram, "Java")
        };
        Function { name: format!("{class}.{method}").into(), module: module.into(), origin, unnamed: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_main_classs_organisation_is_no_library() {
        let module =
            |command, class| Authorship::of_command(command).function(class, "run").module.to_string();
        assert_eq!(module("org.shop.Main --port 1", "org.shop.cart.Cart"), "Java");
        assert_eq!(module("org.shop.Main", "org.hibernate.Session"), "org.hibernate");
        assert_eq!(module("shop.jar", "com.shop.Cart"), "Java");
        assert_eq!(
            module("org.springframework.boot.loader.JarLauncher", "org.springframework.Bean"),
            "org.springframework"
        );
        assert_eq!(module("jdk.compiler/com.sun.tools.javac.Main", "com.sun.tools.javac.Main"), "JDK");
    }
}
