//! Describes the machine.

use std::fs;

use crate::model::{Machine, Text};

/// The CPUs that are online. Their numbers may have gaps.
pub fn online_cpus() -> Vec<usize> {
    let listed =
        fs::read_to_string("/sys/devices/system/cpu/online").ok().and_then(|list| parse_cpu_list(&list));
    listed.unwrap_or_else(|| (0..std::thread::available_parallelism().map_or(1, usize::from)).collect())
}

fn parse_cpu_list(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

/// The value of the first `key : value` line whose key is `key`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)?.trim_start().strip_prefix(':')).map(str::trim)
}

pub fn machine() -> Machine {
    let system = rustix::system::uname();
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let arm = || {
        Some(format!("implementer {} part {}", field(&info, "CPU implementer")?, field(&info, "CPU part")?))
    };
    Machine {
        host: Text::from_bytes(system.nodename().to_bytes()),
        kernel: Text::from_bytes(system.release().to_bytes()),
        arch: Text::from_bytes(system.machine().to_bytes()),
        cpu: field(&info, "model name")
            .map(String::from)
            .or_else(arm)
            .unwrap_or_else(|| "unknown CPU".into())
            .into(),
        cpus: online_cpus().len() as u32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_may_have_gaps() {
        assert_eq!(parse_cpu_list("0-2,5,8-9\n"), Some(vec![0, 1, 2, 5, 8, 9]));
        assert_eq!(parse_cpu_list(""), None);
    }
}
