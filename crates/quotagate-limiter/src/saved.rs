//! The file that carries memory's counts over a restart.
//!
//! ```text
//! "quotagate counts 1\n" | Unix time i64 | time since boot i64 | boot u64 | the counters | checksum u64
//! ```

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, Write};
use std::path::Path;

use quotagate_core::{Counters, Micros, Now, SECOND};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

const HEADING: &[u8] = b"quotagate counts 1\n";

/// A moment by the wall clock and, where the system tells, by a clock that no one can set.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    wall: Micros,
    since_boot: Micros,
    /// 0 if unknown.
    boot: i64,
}

impl Moment {
    pub(crate) fn by_wall_clock(now: Now) -> Self {
        Self { wall: now.wall, since_boot: 0, boot: 0 }
    }

    pub(crate) fn by_system(now: Now) -> Self {
        let booted = || {
            let seconds: f64 = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
            let boot = xxh3_64(&fs::read("/proc/sys/kernel/random/boot_id").ok()?).cast_signed();
            Some(Self { wall: now.wall, since_boot: (seconds * SECOND as f64) as Micros, boot })
        };
        booted().unwrap_or(Self::by_wall_clock(now))
    }

    /// The lesser of what the clocks say, so that a step forward refills nothing. A container may count
    /// its time since boot from its own start, so the wall clock has a say even within one boot.
    fn since(self, earlier: Self) -> Micros {
        let by_wall = self.wall.saturating_sub(earlier.wall);
        let by_boot = self.since_boot.saturating_sub(earlier.since_boot);
        match self.boot != 0 && self.boot == earlier.boot && by_boot >= 0 {
            true if by_wall < 0 || by_wall > by_boot + SECOND => by_boot,
            _ => by_wall.max(0),
        }
    }
}

/// Replaces the file in one step, so that a crash leaves the old one or the new.
pub(crate) fn save(counters: &Counters, path: &Path, now: Now, moment: Moment) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut options = File::options();
    // It names users and addresses.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.write(true).create(true).truncate(true).open(&draft)?;
    let mut out = Summed { file: BufWriter::new(file), sum: Xxh3::new() };
    out.write_all(HEADING)?;
    out.write_all([moment.wall, moment.since_boot, moment.boot].map(i64::to_le_bytes).as_flattened())?;
    counters.save(now, &mut out)?;
    out.file.write_all(&out.sum.digest().to_le_bytes())?;
    out.file.into_inner()?.sync_all()?;
    fs::rename(draft, path)
}

/// Returns the Unix time of the counts that were taken up, if any.
pub(crate) fn restore(counters: &Counters, path: &Path, now: Now, moment: Moment) -> Option<Micros> {
    let cause = match File::open(path).and_then(checked) {
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        Err(error) => error.to_string(),
        Ok(content) => match content.and_then(|content| take_up(counters, content, now, moment)) {
            Some(saved_at) => return Some(saved_at),
            None => "it is damaged, or from another release".to_owned(),
        },
    };
    let aside = path.with_extension("damaged");
    match fs::rename(path, &aside) {
        Ok(()) => {
            tracing::error!(%cause, kept_as = %aside.display(), "the saved counts cannot be read: counting starts afresh")
        }
        Err(error) => {
            tracing::error!(%cause, %error, file = %path.display(), "the saved counts can be neither read nor set aside: counting starts afresh")
        }
    }
    None
}

/// All but the checksum, if that fits. The file is read twice, since it is nearly as large as the counters.
fn checked(mut file: File) -> io::Result<Option<impl BufRead>> {
    let Some(length) = file.metadata()?.len().checked_sub(8) else { return Ok(None) };
    let (mut summed, mut sum) = (Summed { file: io::sink(), sum: Xxh3::new() }, [0; 8]);
    io::copy(&mut (&file).take(length), &mut summed)?;
    file.read_exact(&mut sum)?;
    file.rewind()?;
    Ok((summed.sum.digest().to_le_bytes() == sum).then(|| BufReader::new(file.take(length))))
}

fn take_up(counters: &Counters, mut content: impl BufRead, now: Now, moment: Moment) -> Option<Micros> {
    let mut head = [0; HEADING.len() + 24];
    content.read_exact(&mut head).ok()?;
    let times = head.strip_prefix(HEADING)?.as_chunks().0;
    let [wall, since_boot, boot] = [0, 1, 2].map(|at| i64::from_le_bytes(times[at]));
    counters.restore(content, now, moment.since(Moment { wall, since_boot, boot })).map(|()| wall)
}

struct Summed<W> {
    file: W,
    sum: Xxh3,
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|&written| self.sum.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use quotagate_core::{Facts, Party, Policy, Source, Verdict};

    use super::*;
    use crate::{Limiter, ManualClock, Settings};

    fn limiter(algorithm: &str, wall: Micros) -> Limiter {
        let text = format!("[budget.api]\nlimit = 2\nwindow = \"1h\"\nalgorithm = \"{algorithm}\"");
        let clock = ManualClock::default();
        clock.step_wall(wall * SECOND);
        let policy = Policy::load(&Source::new("policy.toml", &text), None).unwrap();
        Limiter::new(policy, Settings { clock: clock.into(), ..Settings::default() })
    }

    async fn wait(limiter: &Limiter) -> u64 {
        match limiter.decide(Facts::new("GET", "/", None), Party::Anonymous).await.plan.verdict() {
            Verdict::Refuse { retry_after, .. } => retry_after,
            _ => 0,
        }
    }

    #[tokio::test]
    async fn counts_go_on_from_where_they_were() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("counts");
        for (algorithm, full_wait) in
            [("rolling", 3600), ("fixed", 3600), ("calendar", 3600), ("bucket", 1800)]
        {
            let first = limiter(algorithm, 360_000);
            assert_eq!([wait(&first).await, wait(&first).await], [0, 0]);
            first.save_counts(&path).unwrap();
            for (wall, expected) in [(360_100, full_wait - 100), (1000, full_wait), (364_000, 0)] {
                let next = limiter(algorithm, wall);
                assert_eq!(next.restore_counts(&path), Some(360_000 * SECOND));
                assert_eq!(wait(&next).await, expected, "{algorithm} at {wall}");
            }
        }
        let changed = limiter("rolling", 360_000);
        changed.restore_counts(&path);
        assert_eq!(wait(&changed).await, 0);
    }

    #[test]
    #[cfg(unix)]
    fn only_its_owner_can_read_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("counts");
        limiter("fixed", 0).save_counts(&path).unwrap();
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
    }

    #[tokio::test]
    async fn any_damage_sets_the_file_aside() {
        let folder = tempfile::tempdir().unwrap();
        let (path, first) = (folder.path().join("counts"), limiter("fixed", 0));
        wait(&first).await;
        first.save_counts(&path).unwrap();
        let (sound, next) = (fs::read(&path).unwrap(), limiter("fixed", 0));
        for at in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[at] ^= 4;
            for damaged in [&flipped[..], &sound[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(next.restore_counts(&path), None);
                assert_eq!(fs::read(path.with_extension("damaged")).unwrap(), damaged);
            }
        }
        assert_eq!(next.usage().subjects, 0);
    }

    #[test]
    fn within_one_boot_a_step_of_the_wall_clock_changes_nothing() {
        let at =
            |wall, since_boot, boot| Moment { wall: wall * SECOND, since_boot: since_boot * SECOND, boot };
        for wall in [1010, 900_000, 5] {
            assert_eq!(at(wall, 60, 7).since(at(1000, 50, 7)), 10 * SECOND);
        }
        assert_eq!(at(1500, 60, 8).since(at(1000, 50, 7)), 500 * SECOND);
    }
}
