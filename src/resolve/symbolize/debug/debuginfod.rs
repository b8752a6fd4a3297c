//! Downloads debug files by build id, into the cache that gdb and other clients use too.

use std::cell::RefCell;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ureq::Agent;

use crate::model::Text;
use crate::resolve::elf::{Elf, hex};
use crate::sys::{self, http};

const MAX_FILE_BYTES: u64 = 8 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A server may have to unpack a whole package first.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Debuginfod {
    urls: Vec<String>,
    cache: PathBuf,
    agent: Agent,
    /// What went wrong with servers, for the user to be told.
    failures: RefCell<Vec<Text>>,
}

fn shown(server: &str) -> String {
    http::host_of(server).unwrap_or("in DEBUGINFOD_URLS".into())
}

impl Debuginfod {
    /// Returns `None` unless `DEBUGINFOD_URLS` names a server.
    pub fn from_environment() -> Option<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let urls: Vec<_> = std::env::var("DEBUGINFOD_URLS")
            .ok()?
            .split_whitespace()
            .map(|url| url.trim_end_matches('/').into())
            .collect();
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let cache = variable("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches?.join("debuginfod_client")))?;
        if urls.is_empty() {
            return None;
        }
        let config = http::client_config()
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_global(Some(DOWNLOAD_TIMEOUT));
        Some(Self {
            urls,
            cache: std::path::absolute(cache).ok()?,
            agent: config.build().into(),
            failures: RefCell::default(),
        })
    }

    /// Downloads the debug file unless it is cached, and returns its path in the cache.
    pub(super) fn fetch(&self, id: &[u8]) -> Option<PathBuf> {
        let path = self.cache.join(hex(id)).join("debuginfo");
        // Other clients leave an empty file to remember that there was none.
        let is_cached = path.metadata().is_ok_and(|file| file.len() > 0);
        let serves = |server: &String| {
            self.download(server, id, &path).unwrap_or_else(|error| {
                let notice = format!(
                    "names may be missing, because the debuginfod server {} failed: {error:#}",
                    shown(server)
                );
                log::warn!("{notice} (build id {})", hex(id));
                self.failures.borrow_mut().push(notice.into());
                false
            })
        };
        (is_cached || self.urls.iter().any(serves)).then_some(path)
    }

    /// The failures since this was last asked.
    pub fn take_failures(&self) -> Vec<Text> {
        self.failures.take()
    }

    /// Returns false if the server does not have the file.
    fn download(&self, server: &str, id: &[u8], path: &Path) -> Result<bool> {
        let body = match self.agent.get(format!("{server}/buildid/{}/debuginfo", hex(id))).call() {
            Err(ureq::Error::StatusCode(404)) => {
                log::info!("the debuginfod server {} has no file for build id {}", shown(server), hex(id));
                return Ok(false);
            }
            response => response.map_err(|error| anyhow!(http::explain(&error)))?.into_body(),
        };
        let unsaved = |error| {
            anyhow!("its file cannot be saved ({}); set DEBUGINFOD_CACHE_PATH", sys::describe(&error))
        };
        let folder = self.cache.join(hex(id));
        fs::create_dir_all(&folder).map_err(unsaved)?;
        let mut draft =
            tempfile::NamedTempFile::new_in(folder).map_err(|error| unsaved(error.kind().into()))?;
        io::copy(&mut body.into_with_config().limit(MAX_FILE_BYTES).reader(), &mut draft)
            .map_err(|error| anyhow!("a download broke off ({})", sys::describe(&error)))?;
        Elf::load(draft.reopen().map_err(unsaved)?.into())
            .filter(|elf| elf.build_id.as_deref() == Some(id))
            .context("it sent something other than the debug file that was asked for")?;
        draft.persist(path).map_err(|failure| unsaved(failure.error))?;
        Ok(true)
    }
}
