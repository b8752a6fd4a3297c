//! The options that push profiles to Grafana Pyroscope.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::options::parse_duration;
use super::output::print_message;
use crate::formats::export::pyroscope::{
    CONTAINER_LABEL, HOST_LABEL, Labels, MAX_LABEL_NAME_BYTES, MAX_LABEL_VALUE_BYTES, MAX_LABELS, NAME_LABEL,
    PUSH_PATH, SERVICE_LABEL,
};
use crate::session::PushSettings;

#[derive(clap::Args)]
#[command(next_help_heading = "Push")]
pub struct PushOptions {
    /// Send a CPU profile of each period to the Grafana Pyroscope at this URL
    #[arg(long, value_name = "URL", env = "STALLTOP_PUSH", hide_env_values = true)]
    push: Option<String>,
    /// The length of that period, from 1s to 1m
    #[arg(long, value_name = "TIME", default_value = "10s", env = "STALLTOP_PUSH_EVERY", value_parser = parse_period)]
    push_every: Duration,
    /// A header for each push, such as Authorization or X-Scope-OrgID (repeatable)
    #[arg(long, value_name = "NAME: VALUE", env = "STALLTOP_PUSH_HEADER", hide_env_values = true)]
    push_header: Vec<String>,
    /// A label for each pushed profile; it may replace service_name, host or container (repeatable)
    #[arg(long, value_name = "KEY=VALUE", env = "STALLTOP_TAG", value_parser = parse_tag)]
    tag: Vec<(String, String)>,
}

/// A recording keeps its last minute at full resolution, so a longer period could not be cut out exactly.
fn parse_period(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(60);
    parse_duration(text).ok().filter(|period| allowed.contains(period)).ok_or("give a time from 1s to 1m")
}

fn parse_tag(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give a key and a value, such as region=eu")?;
    let is_name = key.starts_with(|first: char| !first.is_ascii_digit())
        && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_name || key.starts_with("__") || key.len() > MAX_LABEL_NAME_BYTES {
        return Err("give a key of letters, digits and _ that begins with no digit and no __");
    }
    if value.is_empty() || value.len() > MAX_LABEL_VALUE_BYTES {
        return Err("give a value of 1 to 2048 bytes");
    }
    Ok((key.into(), value.into()))
}

fn parse_header(text: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}

/// The URL of the push service, from that of the server.
fn push_url(text: &str) -> Option<String> {
    let uri: Uri = text.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
    let authority = uri.authority().filter(|authority| !authority.host().is_empty())?;
    let base = uri.path().trim_end_matches('/').trim_end_matches(PUSH_PATH);
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    Some(format!("{scheme}://{authority}{base}{PUSH_PATH}{query}"))
}

impl PushOptions {
    /// The errors repeat neither the URL nor a header, since both may hold a password.
    pub fn settings(self) -> Result<Option<PushSettings>> {
        let Some(url) = self.push else {
            if !self.tag.is_empty() || !self.push_header.is_empty() {
                print_message("--tag and --push-header do nothing without --push URL");
            }
            return Ok(None);
        };
        let url = push_url(&url).context("--push is not a URL; give one such as http://pyroscope:4040")?;
        let headers: Option<HeaderMap> = self.push_header.iter().map(|text| parse_header(text)).collect();
        let headers = headers.context("a --push-header is not valid; give it as 'NAME: VALUE'")?;
        let tags = Labels::from_iter(self.tag);
        let own = [NAME_LABEL, SERVICE_LABEL, HOST_LABEL, CONTAINER_LABEL];
        let most = MAX_LABELS - own.len();
        if tags.keys().filter(|key| !own.contains(&key.as_str())).count() > most {
            bail!(
                "Pyroscope takes {MAX_LABELS} labels, and stalltop sets {}; give at most {most} --tag",
                own.len()
            );
        }
        Ok(Some(PushSettings { url, period: self.push_every.into(), headers, tags }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_services_path_is_added_to_a_url_once() {
        for given in
            ["https://store/base", "https://store/base/", "https://store/base/push.v1.PusherService/Push"]
        {
            assert_eq!(push_url(given).as_deref(), Some("https://store/base/push.v1.PusherService/Push"));
        }
        assert_eq!(["store:4040", "ftp://store", "http://", ""].map(push_url), [None, None, None, None]);
    }

    #[test]
    fn a_tag_must_be_a_label_that_pyroscope_takes() {
        assert_eq!(parse_tag("region=eu=1"), Ok(("region".into(), "eu=1".into())));
        for bad in ["region", "=eu", "1a=b", "a-b=c", "__name__=x", "a="] {
            assert!(parse_tag(bad).is_err(), "{bad}");
        }
    }
}
