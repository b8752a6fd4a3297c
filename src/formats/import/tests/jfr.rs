//! Flight recordings that are written here byte by byte. `tests/cli/other_profilers.rs` has the JDK's own.

use super::*;

fn number(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 && bytes.len() < 8 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn numbers(values: &[u64]) -> Vec<u8> {
    values.iter().copied().flat_map(number).collect()
}

fn string(text: &str) -> Vec<u8> {
    [&numbers(&[3, text.len() as u64]), text.as_bytes()].concat()
}

/// The size takes four bytes, as it does in the JDK's larger events.
fn event(kind: u64, fields: &[u8]) -> Vec<u8> {
    let size = 5 + fields.len();
    let size = [size as u8 | 0x80, (size >> 7) as u8 | 0x80, (size >> 14) as u8 | 0x80, 0];
    [&size[..], &number(kind), fields].concat()
}

/// Each class with its fields. Ids count from 2. `*` marks a field that is in a pool, and `[` an array.
const CLASSES: [(&str, &str); 13] = [
    ("long", ""),
    ("boolean", ""),
    ("java.lang.String", ""),
    ("Symbol", "string:4"),
    ("Class", "name:*5"),
    ("Method", "type:*6 name:*5"),
    ("Frame", "method:*7 lineNumber:2"),
    ("StackTrace", "truncated:3 frames:[8"),
    ("Thread", "osThreadId:2 javaName:4"),
    ("jdk.ExecutionSample", "startTime:2 sampledThread:*10 stackTrace:*9"),
    ("jdk.ThreadPark", "startTime:2 duration:2 eventThread:*10 stackTrace:*9"),
    ("jdk.ObjectAllocationInNewTLAB", "startTime:2 eventThread:*10 stackTrace:*9 tlabSize:2"),
    ("Endless", "next:14"),
];

#[derive(Default)]
struct Metadata(Vec<String>);

impl Metadata {
    fn element(&mut self, kind: &str, attributes: &[&str], children: &[Vec<u8>]) -> Vec<u8> {
        let first = self.0.len() as u64;
        self.0.extend([kind].iter().chain(attributes).map(ToString::to_string));
        let indexes = Vec::from_iter(first + 1..self.0.len() as u64);
        let counts = [attributes.len() / 2, children.len()].map(|count| number(count as u64));
        [&number(first)[..], &counts[0], &numbers(&indexes), &counts[1], &children.concat()].concat()
    }

    fn event() -> Vec<u8> {
        let mut metadata = Self::default();
        let mut classes = Vec::new();
        for (id, (name, fields)) in (2..).zip(CLASSES) {
            let fields = Vec::from_iter(fields.split_whitespace().map(|field| {
                let (name, class) = field.split_once(':').unwrap();
                let pooled = class.starts_with('*').to_string();
                let dimension = u8::from(class.starts_with('[')).to_string();
                let class = class.trim_start_matches(['*', '[']);
                let attributes =
                    ["name", name, "class", class, "constantPool", &pooled, "dimension", &dimension];
                metadata.element("field", &attributes, &[])
            }));
            classes.push(metadata.element("class", &["name", name, "id", &format!("{id}")], &fields));
        }
        let root = metadata.element("root", &[], &classes);
        let strings = Vec::from_iter(metadata.0.iter().flat_map(|text| string(text)));
        event(0, &[numbers(&[0, 0, 1, metadata.0.len() as u64]), strings, root].concat())
    }
}

/// A pool whose keys count from 1.
fn pool(class: u64, constants: &[Vec<u8>]) -> Vec<u8> {
    let keyed = (1..).zip(constants).flat_map(|(key, constant)| [number(key), constant.clone()].concat());
    numbers(&[class, constants.len() as u64]).into_iter().chain(keyed).collect()
}

/// A chunk whose clock has a thousand ticks in a second.
fn chunk(start_second: u64, events: &[Vec<u8>], pools: &[Vec<u8>]) -> Vec<u8> {
    let checkpoint = event(1, &[numbers(&[0, 0, 0, 0, pools.len() as u64]), pools.concat()].concat());
    let body = [Metadata::event(), events.concat(), checkpoint].concat();
    let header = [68 + body.len() as u64, 0, 68, start_second * 1_000_000_000, 1_000_000_000, 500, 1000];
    [&b"FLR\0\0\x02\0\x01"[..], &header.map(u64::to_be_bytes).concat(), &[0, 0, 0, 1], &body].concat()
}

fn pools(callee: &str) -> Vec<Vec<u8>> {
    vec![
        pool(4, &[string("main")]),
        // The second symbol refers to the pool of strings, and the last is in UTF-16.
        pool(5, &[string("shop/Till"), numbers(&[2, 1]), string(callee), numbers(&[4, 2, 0x67, 0xf6])]),
        pool(6, &[number(1)]),
        pool(7, &[numbers(&[1, 2]), numbers(&[1, 3]), numbers(&[1, 4])]),
        pool(9, &[numbers(&[0, 2, 2, 30, 1, 10]), numbers(&[1, 1, 3, u64::MAX])]),
        pool(10, &[[number(71), string("worker")].concat()]),
    ]
}

/// Two chunks, in which the same keys stand for different methods.
pub fn recording() -> Vec<u8> {
    let sample = |ticks, stack| event(11, &numbers(&[ticks, 1, stack]));
    let park = event(12, &numbers(&[600, 250, 1, 1]));
    let allocation = event(13, &numbers(&[700, 1, 0, 4096]));
    let first = chunk(10, &[sample(500, 1), sample(510, 1), sample(520, 2), park, allocation], &pools("add"));
    [first, chunk(11, &[sample(1500, 1)], &pools("pay"))].concat()
}

#[test]
fn each_kind_of_event_is_a_series_and_each_chunk_has_its_own_constants() {
    let file = recording();
    assert_eq!(
        folded(&file),
        "worker;[cut];shop.Till.gö 1\nworker;shop.Till.main;shop.Till.add 2\nworker;shop.Till.main;shop.Till.pay 1\n"
    );
    assert_eq!(folded_event(&file, "park"), "worker;shop.Till.main;shop.Till.add 250000000\n");
    assert_eq!(folded_event(&file, "allocated"), "worker;[unknown] 4096\n");
    let recording = import(&gzip(&file)).unwrap();
    assert_eq!((recording.meta.started, recording.duration().seconds()), (10, 2.0));
}

#[test]
fn a_recording_that_is_cut_damaged_or_empty_is_refused() {
    let whole = recording();
    let unfinished = [&whole[..8], &[0; 60][..]].concat();
    for (file, why) in [
        (whole[..whole.len() - 5].to_vec(), "cut short"),
        (unfinished, "JFR.dump"),
        (chunk(1, &[], &pools("f")), "settings=profile"),
        (chunk(1, &[vec![0]], &[]), "JFR data is damaged"),
        (chunk(1, &[], &[pool(14, &[vec![]])]), "JFR data is damaged"),
    ] {
        assert!(refusal(&file).contains(why), "{why}: {}", refusal(&file));
    }
}
