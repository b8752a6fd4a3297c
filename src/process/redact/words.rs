//! Recognises the kinds of word that masking keeps.

use std::sync::LazyLock;

use regex_lite::Regex;

const MAX_WORD_BYTES: usize = 40;

pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a tested constant")
}

fn has_word(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// Whether `word` is one with which a server's process title describes that process's role.
pub fn is_role(word: &str) -> bool {
    const ROLES: &str = "master main primary parent child worker process server client cache manager loader \
        background writer launcher logical replication pool idle active waiting is shutting down \
        autovacuum checkpointer walwriter walsender walreceiver parallel in transaction \
        BEGIN COMMIT ROLLBACK SELECT INSERT UPDATE DELETE COPY VACUUM ANALYZE CREATE ALTER DROP INDEX TABLE PARSE BIND";
    has_word(ROLES, word)
}

/// Whether `word` is an option whose name consists of words that many programs use, as in `-log-level=2`.
pub fn is_common_option(word: &str) -> bool {
    const WORDS: &str = "addr address all api auth batch bench benchmem benchtime bind buffer cache cert check class \
        classpath client color concurrency conf config connect connections count cpuprofile daemon data database \
        debug delay delete depth disable driver duration enable endpoint error exec file filter force format grpc \
        header help host http https index input insecure interval iterations json key keystore length level limit \
        listen log loglevel max maxdepth memory memprofile method metrics min mode module name no output parallel \
        pass passin passout password path port prefix preset print procs profile proxy quiet rate read requests \
        retries root run secret seed server size socket source static stats stdin target test threads time timeout \
        tls token trace type url user username verbose version workers write";
    let name = word.trim_start_matches('-').split('=').next().unwrap_or_default();
    name.split(['-', '_', '.']).all(|part| has_word(WORDS, part))
}

/// Whether `word` is like `serve`, `run-tests`, `com.shop.Main` or `v2`: a few parts, each of which is a version, or
/// lower-case letters after an optional capital. Keys and good passwords have digits and capitals in other places.
pub fn is_plain_word(word: &str) -> bool {
    static PART: LazyLock<Regex> = LazyLock::new(|| regex(r"^(?:[A-Z]?[a-z]{1,15}|[a-z]{1,2}[0-9]{1,2})$"));
    let parts: Vec<&str> = word.split(['-', '_', '.']).collect();
    word.len() <= MAX_WORD_BYTES && parts.len() <= 4 && parts.iter().all(|part| PART.is_match(part))
}

/// Whether `word` is like `8080`, `-1.5`, `10s` or `512m`, or is a scenario's placeholder for a number.
pub fn is_plain_number(word: &str) -> bool {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        regex(concat!(
            r"^(?:-?(?:[0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})(?:[num]?s|[hd%]|[kKmMgGT](?:i?[bB])?)?",
            r"|\{(?:[\w.+=-]+\.)?(?:port|duration)\})$"
        ))
    });
    NUMBER.is_match(word)
}

/// Whether a number after the option or variable `name` may be a secret.
pub fn suggests_secret(name: &str) -> bool {
    static ANYWHERE: LazyLock<Regex> = LazyLock::new(|| {
        regex(concat!(
            "(?i)pass|pwd|secret|token|key|auth|cred|cookie|session|signature|salt|otp|pincode|licen[cs]e",
            "|bearer|private|community|hmac|nonce"
        ))
    });
    // These also occur inside harmless words, so each counts only as a whole part of a name.
    const PARTS: &str =
        "pw pin puk tan sig sid jwt pat psk code mfa 2fa cvv cvv2 cvc cvc2 cvn csc card pan iban account ssn";
    static PART: LazyLock<Regex> = LazyLock::new(|| regex("[A-Z]?[a-z0-9]+|[A-Z0-9]+"));
    let is_listed = |part: &str| has_word(PARTS, &part.to_ascii_lowercase());
    ANYWHERE.is_match(name) || PART.find_iter(name).any(|part| is_listed(part.as_str()))
}

/// Whether well-known programs attach a password or a user to this one-letter option, as in `-phunter`.
pub fn is_password_letter(option: &str) -> bool {
    ["-p", "-P", "-a", "-A", "-w", "-u", "-b", "-k"].contains(&option)
}

/// Whether the place of `number` makes it a password, though no option's name says so. `before` starts with the program.
pub fn may_be_password(number: &str, before: &[String]) -> bool {
    match &before[1..] {
        // The same letters also give ports and counts.
        [.., option] if option.starts_with('-') => {
            let is_digits = number.chars().all(|c| c.is_ascii_digit());
            is_password_letter(option) && is_digits && number.parse::<u16>().is_err()
        }
        // As in `AUTH bob 1234`.
        [.., verb, _] => verb.chars().all(char::is_alphabetic) && suggests_secret(verb),
        _ => false,
    }
}

/// Whether `word` begins with the option of one letter that gives a password to a program among `before`.
pub fn takes_password(before: &[String], word: &str) -> bool {
    let letter = |program: &str| match program.rsplit('/').next()? {
        "redis-cli" | "redis-benchmark" | "valkey-cli" | "valkey-benchmark" => Some("-a"),
        "mysql" | "mysqldump" | "mysqladmin" | "mysqlslap" | "mariadb" | "sshpass" | "login" => Some("-p"),
        "mongo" | "mongosh" | "mongodump" | "mongorestore" => Some("-p"),
        "sqlcmd" | "mosquitto_pub" | "mosquitto_sub" | "zip" | "unzip" | "ipmitool" => Some("-P"),
        "ldapsearch" => Some("-w"),
        "snmpwalk" | "snmpbulkwalk" | "snmpget" | "snmpset" | "snmptrap" => Some("-c"),
        _ => None,
    };
    // A wrapper such as `sudo` or `perf record` may come first, but not hundreds of words of it.
    before.iter().take(32).filter_map(|program| letter(program)).any(|letter| word.starts_with(letter))
}

/// The start of `word` that names an option, with its `=`. What follows is its value.
pub fn option_name(word: &str) -> Option<&str> {
    static NAMED: LazyLock<Regex> = LazyLock::new(|| {
        regex(concat!(
            r"^(?:--?$|--[a-z][A-Za-z0-9._-]{0,63}(?:=|$)",
            // Java's properties, its options and its sizes.
            r"|-D[A-Za-z][A-Za-z0-9._-]{0,127}=|-XX:[+-]?[A-Z][A-Za-z0-9]{0,63}(?:=|$)|-X(?:m[xsn]|ss))"
        ))
    });
    if let Some(found) = NAMED.find(word) {
        return Some(found.as_str());
    }
    // With one dash, `-verbose` is a name, while `-phunter` and `-j8` are a letter and its value.
    // Their forms are the same, so a long word is a name only if it is a common one or ends in `=`.
    let letter = word.get(..2).filter(|letter| letter.as_bytes()[1].is_ascii_alphabetic())?;
    let (name, with_sign) = word.find('=').map_or((word, word), |at| (&word[..at], &word[..=at]));
    let is_cluster = name.len() <= 3 && name[1..].chars().all(|c| c.is_ascii_alphabetic());
    let is_word = is_plain_word(&name[1..])
        && !name[1..].starts_with(char::is_uppercase)
        && (name.len() <= 5 || name != word);
    let is_name =
        is_common_option(name) || name == letter || ((is_cluster || is_word) && !is_password_letter(letter));
    Some(if is_name { with_sign } else { letter })
}

/// Splits `NAME=VALUE`, unless the word may be Base64 with its padding.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    static VARIABLE: LazyLock<Regex> = LazyLock::new(|| regex("^[A-Z_][A-Z0-9_]{0,63}$"));
    let (name, value) = word.split_once('=')?;
    let is_padding = value.chars().all(|c| c == '=');
    (!is_padding && (VARIABLE.is_match(name) || is_plain_word(name))).then_some((name, value))
}
