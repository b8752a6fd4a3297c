//! Takes secrets out of command lines and URLs before they are shown or saved.
//!
//! A secret is recognised by what it is called or where it stands, not by how it looks.

use std::sync::LazyLock;

use regex_lite::Regex;

const HIDDEN: &str = "***";
/// Part of the name of an option, variable, header or query parameter whose value is secret.
const SECRET: &str = r"(?:pass(?:word|wd|phrase)?|pwd|secret|token|key|auth(?:orization)?|credentials?|cookie|sig(?:nature)?|session|dsn)";
const VALUE: &str = r#"(?:"[^"]*"|'[^']*'|[^\s&;"']+)"#;

fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?i){pattern}")).expect("the pattern is a tested constant")
}

/// Each keeps its first and second group and hides what lies between.
static RULES: LazyLock<[Regex; 7]> = LazyLock::new(|| {
    let name = format!(r"{SECRET}(?:[_.-][\w.-]*)?");
    [
        regex(r"(://[^/\s:@]*:)[^/\s]+(@)"),
        regex(r"(://)[^/\s:@]{16,}(@)"),
        regex(&format!(r#"((?:^|["'\s])[\w-]*{name}:\s+)[^"']+()"#)),
        regex(&format!(r#"({name}"?\s*=\s*|{name}":\s*){VALUE}()"#)),
        regex(&format!(r#"((?:^|\s)--?[\w.-]*{name}\s+)(?:"[^"]*"|'[^']*'|[^\s-]\S*)()"#)),
        regex(r#"(\bcurl\s.*\s(?:-u|--user)\s+["']?[^\s:]*:)[^\s"']+()"#),
        regex(r"(\bbearer\s+)[\w.~+/=-]+()"),
    ]
});
/// An option whose value is the next argument.
static SECRET_OPTION: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"^--?[\w.-]*{SECRET}(?:[_.-][\w.-]*)?$")));
/// An option whose value is the rest of its argument, spaces and all.
static SECRET_ASSIGNMENT: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"^(-[\w.-]*{SECRET}(?:[_.-][\w.-]*)?=)")));

/// Also with the option that gives it in front.
static SECRET_HEADER: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"^\s*(?:--header=)?[\w-]*(?:{SECRET}|jwt)[\w-]*\s*$")));

/// The one-letter option with which a well-known client takes a password.
fn password_letter(program: &str) -> Option<&'static str> {
    match program.rsplit('/').next()? {
        "redis-cli" | "redis-benchmark" | "valkey-cli" | "valkey-benchmark" => Some("-a"),
        "mysql" | "mysqldump" | "mysqlslap" | "mariadb" | "mongosh" | "sshpass" => Some("-p"),
        "curl" => Some("-u"),
        _ => None,
    }
}

pub fn text(raw: &str) -> String {
    let replacement = format!("${{1}}{HIDDEN}${{2}}");
    RULES.iter().fold(raw.to_owned(), |text, rule| rule.replace_all(&text, &replacement).into_owned())
}

/// A line such as `Authorization: Bearer abc`.
pub fn header(line: &str) -> String {
    match line.split_once(':') {
        Some((name, _)) if SECRET_HEADER.is_match(name) => format!("{name}: {HIDDEN}"),
        _ => text(line),
    }
}

/// The value of a variable.
pub fn variable(name: &str, value: &str) -> String {
    if SECRET_OPTION.is_match(&format!("-{name}")) { HIDDEN.into() } else { text(value) }
}

pub fn command(words: &[String]) -> Vec<String> {
    let (mut letter, mut hide_next, mut header_next) = (None, false, false);
    let redact = |word: &String| {
        letter = password_letter(word).or(letter);
        let is_header = std::mem::replace(&mut header_next, word == "-H" || word == "--header")
            || word.starts_with("-H")
            || word.starts_with("--header=");
        let announces = SECRET_OPTION.is_match(word) || letter == Some(word);
        if std::mem::replace(&mut hide_next, announces) && !word.starts_with("--") {
            return HIDDEN.to_owned();
        }
        let prefix = SECRET_ASSIGNMENT.find(word).map(|found| found.as_str());
        match prefix.or(letter.filter(|letter| word.len() > 2 && word.starts_with(letter))) {
            Some(prefix) => format!("{prefix}{HIDDEN}"),
            None if is_header => header(word),
            None => text(word),
        }
    };
    words.iter().map(redact).collect()
}

/// stalltop's own arguments. A request's body may hold anything, so it is hidden too.
pub fn own_arguments() -> Vec<String> {
    let mut words =
        command(&Vec::from_iter(std::env::args_os().skip(1).map(|word| word.display().to_string())));
    let mut is_body = false;
    for word in words.iter_mut().take_while(|word| *word != "--") {
        let follows_option = std::mem::replace(&mut is_body, word == "--body");
        let from = if word.starts_with("--body=") { "--body=".len() } else { 0 };
        if (follows_option || from > 0) && !word[from..].starts_with('@') {
            word.replace_range(from.., HIDDEN);
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(line: &str) -> String {
        command(&shlex::split(line).unwrap()).join(" ")
    }

    #[test]
    fn secrets_go_and_their_names_stay() {
        let cases = [
            ("app --password hunter2 --port 80", "app --password *** --port 80"),
            ("app '--api-key=two words' -v", "app --api-key=*** -v"),
            ("redis-server --requirepass hunter2", "redis-server --requirepass ***"),
            ("env AWS_SECRET_ACCESS_KEY=hunter2 app", "env AWS_SECRET_ACCESS_KEY=*** app"),
            ("java -Ddb.password=hunter2 Main", "java -Ddb.password=*** Main"),
            ("app postgres://bob:hun@ter2@db/x", "app postgres://bob:***@db/x"),
            ("app http://h/?a=1&access_token=hunter2&b=2", "app http://h/?a=1&access_token=***&b=2"),
            ("curl -H 'Authorization: Basic aHVudGVy' -u bob:hunter2", "curl -H Authorization: *** -u ***"),
            ("sh -c 'app --token hunter2; ls'", "sh -c app --token *** ls"),
            (r#"app '{"password": "hunter 2"}'"#, r#"app {"password": ***}"#),
            ("sh -c 'curl -s -u bob:hunter2 x'", "sh -c curl -s -u bob:*** x"),
            (
                "wrk -H X-Api-Key:hunter2 -HCookie:a=b --header=Accept:a",
                "wrk -H X-Api-Key: *** -HCookie: *** --header=Accept:a",
            ),
            ("mysql -phunter2 shop", "mysql -p*** shop"),
        ];
        for (line, expected) in cases {
            assert_eq!(redacted(line), expected);
        }
    }

    #[test]
    fn ordinary_arguments_are_untouched() {
        for line in ["app -p 80 --keyspace users --passes=3 --no-auth --verbose", "ssh://git@host/repo a=b"] {
            assert_eq!(redacted(line), line);
        }
    }
}
