//! Downloads debug files by build id, into the cache that gdb and other clients use too.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ureq::Agent;
use ureq::tls::TlsConfig;

use crate::code::elf::{Elf, hex};

const MAX_FILE_BYTES: u64 = 8 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A server may have to unpack a whole package first.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Debuginfod {
    urls: Vec<String>,
    cache: PathBuf,
    agent: Agent,
}

impl Debuginfod {
    /// `None` unless `DEBUGINFOD_URLS` names a server.
    pub fn from_environment() -> Option<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let urls: Vec<_> = std::env::var("DEBUGINFOD_URLS")
            .ok()?
            .split_whitespace()
            .map(|url| url.trim_end_matches('/').into())
            .collect();
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let cache = variable("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches?.join("debuginfod_client")))?;
        #[allow(deprecated, reason = "the other provider needs cmake to build")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_global(Some(DOWNLOAD_TIMEOUT));
        (!urls.is_empty()).then_some(Self {
            urls,
            cache: std::path::absolute(cache).ok()?,
            agent: config.build().into(),
        })
    }

    /// The path of the debug file in the cache.
    pub(super) fn fetch(&self, id: &[u8]) -> Option<PathBuf> {
        let path = self.cache.join(hex(id)).join("debuginfo");
        // Other clients leave an empty file to remember that there was none.
        let is_cached = path.metadata().is_ok_and(|file| file.len() > 0);
        (is_cached || self.urls.iter().any(|url| self.download(url, id, &path).is_some())).then_some(path)
    }

    fn download(&self, server: &str, id: &[u8], path: &Path) -> Option<()> {
        let body = self.agent.get(format!("{server}/buildid/{}/debuginfo", hex(id))).call().ok()?.into_body();
        fs::create_dir_all(path.parent()?).ok()?;
        let mut draft = tempfile::NamedTempFile::new_in(path.parent()?).ok()?;
        io::copy(&mut body.into_with_config().limit(MAX_FILE_BYTES).reader(), &mut draft).ok()?;
        Elf::load(draft.reopen().ok()?).filter(|elf| elf.build_id.as_deref() == Some(id))?;
        draft.persist(path).ok().map(drop)
    }
}
