//! A snapshot, as `report --json` and `export --format folded` describe it.

use serde_json::Value;

pub struct Profile {
    pub report: Value,
    /// Each stack, thread name first, with its seconds.
    pub stacks: Vec<(String, f64)>,
}

impl Profile {
    pub fn new(report: Value, folded: &str) -> Self {
        let line = |line: &str| {
            line.rsplit_once(' ')
                .map(|(stack, micros)| (format!(";{stack};"), micros.parse::<f64>().unwrap() / 1e6))
        };
        Self { report, stacks: folded.lines().filter_map(line).collect() }
    }

    /// The time in stacks that have these frames, or runs of frames, in this order.
    pub fn seconds(&self, frames: &[&str]) -> f64 {
        let has_all = |stack: &str| {
            let mut wanted = frames.iter().map(|frame| format!(";{frame};"));
            wanted
                .try_fold(stack, |rest, frame| Some(&rest[rest.find(&frame)? + frame.len() - 1..]))
                .is_some()
        };
        self.stacks.iter().filter(|stack| has_all(&stack.0)).map(|stack| stack.1).sum()
    }

    /// Checks that the last of `frames` was sampled, and always below the others.
    #[track_caller]
    pub fn assert_whole(&self, frames: &[&str]) {
        let innermost = frames.last().unwrap().rsplit(';').next().unwrap();
        let whole = self.seconds(frames);
        assert!(whole > 0.0 && whole == self.seconds(&[innermost]), "{frames:?} in {self}");
    }

    pub fn percent(&self, frames: &[&str]) -> f64 {
        self.seconds(frames) / self.seconds(&[]) * 100.0
    }

    /// The number at a JSON pointer into the report, such as `/samples/total`.
    #[track_caller]
    pub fn number(&self, pointer: &str) -> f64 {
        self.report
            .pointer(pointer)
            .and_then(Value::as_f64)
            .unwrap_or_else(|| panic!("no {pointer} in {self}"))
    }

    /// The time that a thread's percentage `field` stands for.
    #[track_caller]
    pub fn thread_seconds(&self, name: &str, field: &str) -> f64 {
        let at = self.report["threads"]
            .as_array()
            .unwrap()
            .iter()
            .position(|thread| thread["name"] == name)
            .unwrap();
        self.number(&format!("/threads/{at}/{field}")) / 100.0 * self.number("/duration_s")
    }

    #[track_caller]
    pub fn function(&self, name: &str) -> &Value {
        let found =
            self.report["functions"].as_array().unwrap().iter().find(|function| function["name"] == name);
        found.unwrap_or_else(|| panic!("no {name} in {self}"))
    }

    /// The id and function of each finding, except those that a busy machine causes.
    pub fn findings(&self) -> Vec<(&str, &str)> {
        let all = self.report["findings"].as_array().unwrap().iter();
        let all = all.map(|finding| {
            (finding["id"].as_str().unwrap(), finding["function"].as_str().unwrap_or_default())
        });
        let of_the_machine = [
            "noisy-neighbour",
            "runqueue-delay",
            "cpu-saturated",
            "cpu-throttled",
            "numa-remote",
            "smt-shared",
        ];
        all.filter(|finding| !of_the_machine.contains(&finding.0)).collect()
    }

    /// Percent of the time whose running function has a name, leaving out code that was stripped of
    /// its name, kernel code that may not be seen, and time that has no sample.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn named_where_names_exist(&self) -> f64 {
        let share = |wanted: fn(Option<&str>) -> bool| {
            let functions = self.report["functions"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|function| wanted(function["unnamed"].as_str()));
            functions.map(|function| function["self_pct"].as_f64().unwrap()).sum::<f64>()
        };
        let could_be_named = |why: Option<&str>| {
            let has_no_name = ["no symbol", "kernel frames", "no sample covers"];
            why.is_none_or(|why| !has_no_name.iter().any(|reason| why.contains(reason)))
        };
        share(|why| why.is_none()) / share(could_be_named) * 100.0
    }
}

/// Shows the heaviest stacks, for the message of a failed assertion.
impl std::fmt::Display for Profile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut stacks: Vec<_> = self.stacks.iter().collect();
        stacks.sort_by(|a, b| b.1.total_cmp(&a.1));
        writeln!(f, "{} {}", self.report["samples"], self.report["notices"])?;
        stacks.iter().take(12).try_for_each(|(stack, seconds)| {
            writeln!(
                f,
                "{seconds:.3} {}",
                &stack[stack.floor_char_boundary(stack.len().saturating_sub(400))..]
            )
        })
    }
}
