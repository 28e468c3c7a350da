//! Reading the policy and its overrides from disk, and reloading them when they change.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use quotagate_core::{Policy, Rate, Source};
use quotagate_limiter::Limiter;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::BadInput;

/// Parsing can take a few hundred times a file's size in memory, and a reload does it in a live gateway.
const MAX_FILE: u64 = 2 << 20;
/// Comparing the files' metadata by path sees a write, a rename and a moved symlink alike, on any file
/// system. A change is taken up once it has stood for one look, so that a half-written file is not.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// How many reloads took effect, and how many were refused.
pub(crate) static RELOADS: AtomicU64 = AtomicU64::new(0);
pub(crate) static FAILED_RELOADS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
pub(crate) struct PolicyFiles {
    pub(crate) policy: Option<PathBuf>,
    pub(crate) overrides: Option<PathBuf>,
    pub(crate) default_limit: Option<Rate>,
}

/// The files' contents, and their versions from just before they were read.
pub(crate) struct Texts {
    versions: Vec<Option<Version>>,
    policy: String,
    overrides: Option<String>,
}

/// A file's inode, length and time of last change.
type Version = (u64, u64, i64, i64);

impl PolicyFiles {
    pub(crate) fn load(&self) -> anyhow::Result<Policy> {
        self.parse(&self.read()?)
    }

    pub(crate) fn read(&self) -> anyhow::Result<Texts> {
        let versions = self.versions();
        let policy = self.policy.as_deref().map(read_text).transpose()?.unwrap_or_default();
        Ok(Texts { versions, policy, overrides: self.overrides.as_deref().map(read_text).transpose()? })
    }

    pub(crate) fn parse(&self, texts: &Texts) -> anyhow::Result<Policy> {
        let [name, overrides_name] = [&self.policy, &self.overrides]
            .map(|path| path.as_deref().unwrap_or(Path::new("")).to_string_lossy());
        let overrides = texts.overrides.as_deref().map(|text| Source::new(&overrides_name, text));
        let policy = Policy::load(&Source::new(&name, &texts.policy), overrides.as_ref())?;
        quotagate_tower::check_identity(&policy).map_err(|fault| BadInput(format!("{name}: {fault}")))?;
        Ok(self.default_limit.into_iter().fold(policy, Policy::with_default_rate))
    }

    /// Reloads on SIGHUP, and whenever the files are no longer those that `loaded` was read from. `vet`
    /// has the last word on each new policy.
    pub(crate) fn watch(
        self,
        loaded: Texts,
        limiter: Limiter,
        vet: impl Fn(Policy) -> anyhow::Result<Policy> + Copy + Send + 'static,
    ) -> anyhow::Result<impl Future<Output = ()>> {
        let mut hangups = signal(SignalKind::hangup())?;
        let mut tried = loaded.versions;
        let mut seen = tried.clone();
        Ok(async move {
            loop {
                let signalled = tokio::time::timeout(LOOK_EVERY, hangups.recv()).await.is_ok();
                let before = std::mem::replace(&mut seen, self.versions());
                if signalled || (seen != tried && seen == before) {
                    tried.clone_from(&seen);
                    let (files, limiter) = (self.clone(), limiter.clone());
                    drop(tokio::task::spawn_blocking(move || files.reload(&limiter, signalled, vet)).await);
                }
            }
        })
    }

    fn reload(&self, limiter: &Limiter, signalled: bool, vet: impl Fn(Policy) -> anyhow::Result<Policy>) {
        let policy = self.read().and_then(|texts| {
            // A save that failed, or has only begun, must not lift every budget.
            let emptied = self.policy.is_some() && texts.policy.is_empty();
            anyhow::ensure!(signalled || !emptied, "the policy file is empty; send SIGHUP if that is meant");
            vet(self.parse(&texts)?)
        });
        if policy.is_ok() { &RELOADS } else { &FAILED_RELOADS }.fetch_add(1, Relaxed);
        match policy {
            Ok(policy) => {
                limiter.reload(policy);
                tracing::info!("policy reloaded");
            }
            Err(error) => tracing::error!("policy not reloaded, and the old one stays in force:\n{error:#}"),
        }
    }

    fn versions(&self) -> Vec<Option<Version>> {
        use std::os::unix::fs::MetadataExt;
        let version = |path: &PathBuf| {
            let file = path.metadata().ok().filter(|file| file.is_file())?;
            Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
        };
        self.policy.iter().chain(&self.overrides).map(version).collect()
    }
}

/// Reads a file of settings, whatever editor saved it.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let name = path.display();
    (File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)))
        .with_context(|| BadInput(format!("cannot read {name}")))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(BadInput(format!("{name} is larger than 2 MiB")).into());
    }
    // Follows a byte-order mark, so that UTF-16 from Windows reads as well.
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (text, _, true) => {
            let line = text.split('\u{fffd}').next().unwrap_or_default().split('\n').count();
            Err(BadInput(format!("{name}:{line}: this is not UTF-8; save the file as UTF-8")).into())
        }
    }
}
