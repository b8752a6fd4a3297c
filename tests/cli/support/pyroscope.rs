//! A stand-in for Grafana Pyroscope. It reads each push by that service's schema, and refuses what breaks its default
//! limits.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Instant, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::Value;

use super::SOURCES;

/// A profile that has passed the checks.
#[derive(Clone, Debug)]
pub struct Pushed {
    pub id: String,
    pub labels: BTreeMap<String, String>,
    /// The seconds of CPU time in each running function.
    pub seconds: BTreeMap<String, f64>,
}

#[derive(Clone, Debug)]
pub struct Push {
    pub time: Instant,
    /// The request's line and headers, in lower case.
    pub head: String,
    pub profile: Result<Pushed, String>,
    pub is_accepted: bool,
}

pub struct Store {
    pub url: String,
    pushes: Arc<Mutex<Vec<Push>>>,
}

fn check(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.into()) }
}

fn as_json(message: &DynamicMessage) -> Value {
    let options = SerializeOptions::new().stringify_64_bit_integers(false).skip_default_fields(false);
    message.serialize_with_options(serde_json::value::Serializer, &options).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn read_labels(series: &Value) -> Result<BTreeMap<String, String>, String> {
    let mut labels = BTreeMap::new();
    let valid_name = regex_lite::Regex::new("^[a-zA-Z_][a-zA-Z0-9_]{0,1023}$").unwrap();
    for label in list(&series["labels"]) {
        let [name, value] = ["name", "value"].map(|key| label[key].as_str().unwrap().to_owned());
        check(valid_name.is_match(&name) && value.len() <= 2048, "a label is not valid")?;
        check(labels.insert(name, value).is_none(), "a label comes twice")?;
    }
    check(labels.len() <= 30, "too many labels")?;
    let has = |name: &str| labels.get(name).is_some_and(|value| !value.is_empty());
    check(has("__name__") && has("service_name"), "the profile or the service has no name")?;
    Ok(labels)
}

fn read_profile(schema: &DescriptorPool, packed: &[u8]) -> Result<BTreeMap<String, f64>, String> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(packed).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    check(bytes.len() <= 4 << 20, "the profile is too large")?;
    let message = DynamicMessage::decode(schema.get_message_by_name("push.v1.Profile").unwrap(), &bytes[..]);
    let profile = as_json(&message.map_err(|error| error.to_string())?);
    let string =
        |index: &Value| profile["stringTable"][index.as_u64().unwrap_or(0) as usize].as_str().unwrap_or("");
    let kind = |kind: &Value| [string(&kind["type"]), string(&kind["unit"])];
    check(
        profile["period"].as_i64() > Some(0) && kind(&profile["periodType"]) == ["cpu", "nanoseconds"],
        "no period",
    )?;
    let cpu = list(&profile["sampleType"])
        .iter()
        .position(|it| kind(it) == ["cpu", "nanoseconds"])
        .ok_or("no CPU time")?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let ahead = profile["timeNanos"].as_f64().unwrap() / 1e9 - now;
    check((-3600.0..600.0).contains(&ahead), "the time is out of range")?;
    check(list(&profile["sample"]).len() <= 16_000, "too many samples")?;

    let row = |table: &str, id: &Value| {
        list(&profile[table])
            .iter()
            .find(|row| row["id"] == *id && *id != 0)
            .ok_or(format!("no such {table}"))
    };
    let mut seconds = BTreeMap::new();
    for sample in list(&profile["sample"]) {
        let locations = list(&sample["locationId"]).iter().map(|id| row("location", id));
        let locations = locations.collect::<Result<Vec<_>, _>>()?;
        check((1..=1000).contains(&locations.len()), "a stack is empty or too deep")?;
        check(list(&sample["value"]).len() == list(&profile["sampleType"]).len(), "a sample lacks a value")?;
        let name = string(&row("function", &locations[0]["line"][0]["functionId"])?["name"]);
        *seconds.entry(name.to_owned()).or_default() += sample["value"][cpu].as_f64().unwrap() / 1e9;
    }
    Ok(seconds)
}

fn read_push(schema: &DescriptorPool, head: &str, body: &[u8]) -> Result<Pushed, String> {
    check(head.starts_with("post /push.v1.pusherservice/push "), "no such service")?;
    check(head.contains("content-type: application/json\r\n"), "the body is not JSON")?;
    // This refuses any field that the schema does not have.
    let descriptor = schema.get_message_by_name("push.v1.PushRequest").unwrap();
    let request = DynamicMessage::deserialize(descriptor, &mut serde_json::Deserializer::from_slice(body));
    let request = as_json(&request.map_err(|error| error.to_string())?);
    let [series] = list(&request["series"]) else { return Err("not one series".into()) };
    let [sample] = list(&series["samples"]) else { return Err("not one profile".into()) };
    let packed = BASE64_STANDARD.decode(sample["rawProfile"].as_str().unwrap()).unwrap();
    let id = sample["ID"].as_str().unwrap().to_owned();
    let uuid = regex_lite::Regex::new("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$").unwrap();
    check(uuid.is_match(&id), "the id is no UUID")?;
    Ok(Pushed { id, labels: read_labels(series)?, seconds: read_profile(schema, &packed)? })
}

fn read_request(stream: &TcpStream) -> Option<(String, Vec<u8>)> {
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|&length| length > 0)?;
    }
    let head = head.to_lowercase();
    let mut body = vec![0; head.split_once("content-length: ")?.1.lines().next()?.parse().ok()?];
    reader.read_exact(&mut body).ok()?;
    Some((head, body))
}

impl Store {
    /// The first pushes get the `refusals`, each a status with any headers after it.
    pub fn start(refusals: &'static [&'static str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let schema = protox::compile(["pyroscope.proto"], [SOURCES]).unwrap();
        let schema = DescriptorPool::from_file_descriptor_set(schema).unwrap();
        let pushes = Arc::<Mutex<Vec<Push>>>::default();
        let log = pushes.clone();
        thread::spawn(move || {
            let mut refusals = refusals.iter().copied();
            for mut stream in listener.incoming().flatten() {
                let Some((head, body)) = read_request(&stream) else { continue };
                let profile = read_push(&schema, &head, &body);
                let status =
                    refusals.next().unwrap_or(if profile.is_ok() { "200 OK" } else { "400 Bad Request" });
                log.lock().unwrap().push(Push {
                    time: Instant::now(),
                    head,
                    profile,
                    is_accepted: status == "200 OK",
                });
                let _ =
                    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{{}}");
            }
        });
        Self { url, pushes }
    }

    pub fn pushes(&self) -> Vec<Push> {
        self.pushes.lock().unwrap().clone()
    }

    /// The profiles that were accepted. It fails if any push has broken a rule.
    #[track_caller]
    pub fn accepted(&self) -> Vec<Pushed> {
        let all = self.pushes().into_iter().map(|push| (push.profile.unwrap(), push.is_accepted));
        all.filter(|push| push.1).map(|push| push.0).collect()
    }
}
