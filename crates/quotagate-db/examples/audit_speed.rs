//! Measures the audit log and the key check.
//!
//! `cargo run --release -p quotagate-db --example audit_speed -- [sqlite|postgres] [write] [search] [keys]`

use std::error::Error;
use std::fmt::Write;
use std::hint::black_box;
use std::net::Ipv4Addr;
use std::time::Instant;

use futures_util::TryStreamExt;
use jiff::Timestamp;
use quotagate_db::{
    AuditFilter, AuditLog, AuditSettings, Database, Directory, Entry, KeyCaps, NewKey, Paging,
};
use quotagate_servers::Postgres;
use rustix::time::{ClockId, clock_gettime};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// One second of a busy gateway, which is what the log writes at a time.
const RATE: u64 = 50_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let asked = |name: &str| arguments.iter().any(|argument| argument == name);
    let server = asked("postgres").then(Postgres::start).transpose()?;
    let jobs = ["write", "write", "search", "keys"];
    for (index, job) in
        jobs.into_iter().enumerate().filter(|(_, job)| asked(job) || !jobs.into_iter().any(asked))
    {
        let folder = tempfile::tempdir()?;
        let url = server.as_ref().map(Postgres::fresh_database).transpose()?;
        let database = Database::open(folder.path(), url.as_deref()).await?;
        match job {
            "write" => write(&database, if index == 0 { 1 } else { 1_000_000 }).await?,
            "search" => search(&database).await?,
            _ => keys(&database).await?,
        }
        database.close().await;
    }
    Ok(())
}

/// The processor time of all of this process's threads, in microseconds.
fn cpu() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

fn request_id(number: u64) -> String {
    uuid::Uuid::from_u128(xxh3_128(&number.to_le_bytes())).to_string()
}

fn key_id(user: u64) -> String {
    format!("key_{:016x}", xxh3_64(&user.to_be_bytes()))
}

/// Records `count` requests of `users` users, and returns the processor time that the log took for each.
async fn fill(log: &AuditLog, count: u64, users: u64) -> Result<f64> {
    let start_ms = Timestamp::now().as_millisecond() - (count * 1000 / RATE) as i64;
    let mut spent = 0.0;
    let mut text = String::new();
    for second in 0..count / RATE {
        // The texts lie end to end, as cheap to read as those of a request that was just handled.
        text.clear();
        let numbers = second * RATE..(second + 1) * RATE;
        for number in numbers.clone() {
            let random = xxh3_64(&number.to_le_bytes());
            let (user, order) = (random % users, (random >> 32) % 1000);
            write!(text, "{}user-{user:07}{}/api/v1/orders/{order:03}", request_id(number), key_id(user))?;
        }
        let before = cpu();
        for (index, number) in numbers.enumerate() {
            let (random, text) = (xxh3_64(&number.to_le_bytes()), &text[index * 86..][..86]);
            log.record(Entry {
                time_ms: start_ms + (number * 1000 / RATE) as i64,
                request_id: &text[..36],
                user: Some(&text[36..48]),
                key: Some(&text[48..68]),
                method: "GET",
                path: &text[68..],
                status: 200,
                address: Some(Ipv4Addr::from(0x0a00_0000 + (random % users) as u32).into()),
                duration_us: 200 + (random >> 54),
                ..Entry::default()
            });
        }
        log.flush().await?;
        if second % 5 == 4 {
            log.tidy().await?;
        }
        spent += cpu() - before;
    }
    if log.lost() > 0 {
        return Err("records were lost".into());
    }
    Ok(spent / count as f64)
}

async fn write(database: &Database, users: u64) -> Result {
    // A small cap, so that the cost of removing records is counted too.
    let settings = AuditSettings { max_bytes: 64 << 20, ..AuditSettings::default() };
    let log = AuditLog::start(database.clone(), settings, Timestamp::now)?;
    println!("record, {users} users: {:.3} µs of CPU", fill(&log, 3_000_000, users).await?);
    Ok(log.close().await?)
}

async fn search(database: &Database) -> Result {
    let log = AuditLog::start(database.clone(), AuditSettings::default(), Timestamp::now)?;
    println!("record, 100000 users, growing: {:.3} µs of CPU", fill(&log, 10_000_000, 100_000).await?);
    type Filter = fn(&mut AuditFilter, u64);
    let searches: [(&str, Filter); 7] = [
        ("a user", |filter, n| filter.user = Some(format!("user-{n:07}"))),
        ("a user with no records", |filter, n| filter.user = Some(format!("nobody-{n}"))),
        ("everyone", |_, _| {}),
        ("a key", |filter, n| filter.key = Some(key_id(n))),
        ("an address", |filter, n| filter.address = Some(Ipv4Addr::from(0x0a00_0000 + n as u32).into())),
        ("a request id", |filter, n| filter.request_id = Some(request_id(n))),
        ("a status that never occurs", |filter, n| filter.status = Some(500 + n as u16)),
    ];
    for (name, set) in searches {
        let (mut times, mut found) = (Vec::new(), 0);
        for n in 0..15 {
            let mut filter = AuditFilter::default();
            set(&mut filter, n);
            let started = Instant::now();
            found = log.search(&filter, &Paging::default()).await?.items.len();
            times.push(started.elapsed());
        }
        times.sort();
        println!(
            "latest page of {name}: {found} records, median {:.1?}, slowest {:.1?}",
            times[7], times[14]
        );
    }
    let started = Instant::now();
    let count =
        log.export(&AuditFilter::default())?.try_fold(0, async |sum, batch| Ok(sum + batch.len())).await?;
    println!("export: {count} records in {:.1?}", started.elapsed());
    Ok(log.close().await?)
}

async fn keys(database: &Database) -> Result {
    const KEYS: u64 = 1_000_000;
    let now = Timestamp::now();
    let new = (0..KEYS).map(|user| NewKey::for_user(format!("user-{user:07}"))).collect();
    let started = Instant::now();
    let issued = Directory::load(database.clone()).await?.create_keys(new, KeyCaps::default(), now).await?;
    println!("make {KEYS} keys: {:.1?}", started.elapsed());
    let started = Instant::now();
    let directory = Directory::load(database.clone()).await?;
    println!("load them: {:.1?}", started.elapsed());
    for in_use in [1, KEYS] {
        let pick = |n: u64| issued[(xxh3_64(&n.to_le_bytes()) % in_use) as usize].secret.as_str();
        let secrets: String = (0..KEYS).map(pick).collect();
        let started = Instant::now();
        for secret in secrets.as_bytes().chunks(pick(0).len()) {
            black_box(directory.authenticate(secret, now.as_millisecond())?.user());
        }
        println!("authenticate, {in_use} in use: {:.0?}", started.elapsed() / KEYS as u32);
    }
    Ok(())
}
