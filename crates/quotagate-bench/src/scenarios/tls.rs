//! HTTP/1.1 over TLS 1.3, beside nginx with the same P-256 certificate, key exchange and cipher.

use std::process::Command;

use anyhow::Result;

use crate::compare::compare;
use crate::h2load::H2load;
use crate::probe::Probe;
use crate::process::output;
use crate::report::{AS_A_PROXY, Comparison};
use crate::rig::Rig;
use crate::servers::{self, NGINX, POLICY};

const SELF_SIGNED: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench";
const PROOF: &[&str] = &["TLSv1.3", "TLS_AES_128_GCM_SHA256", "X25519", "Application protocol: http/1.1"];

pub(super) fn run(rig: &Rig) -> Result<Vec<Comparison>> {
    let upstream = servers::upstream(rig)?;
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| upstream.path(name).display().to_string());
    output(Command::new("openssl").args(SELF_SIGNED.split(' ')).args(["-out", &cert, "-keyout", &key]))?;

    let flags = ["--tls-cert", &cert, "--tls-key", &key];
    let ours = servers::quotagate(rig, &upstream, POLICY, &flags)?.counting("user-day", 1);
    let listen =
        format!("@LISTEN@ ssl; ssl_protocols TLSv1.3; ssl_certificate {cert}; ssl_certificate_key {key}");
    let nginx = [servers::nginx(rig, &upstream, &NGINX.replace("@LISTEN@", &listen))?];
    let measure = |work, flags, count| {
        let load = H2load { probe: Probe { scheme: "https", ..Probe::new("/") }, flags, count, proof: PROOF };
        compare(rig, work, &load, &ours, &nginx, AS_A_PROXY)
    };
    Ok(vec![
        measure("TLS, kept alive", &["--h1", "-c64"], None)?,
        measure(
            "TLS, a full handshake a request",
            &["--h1", "-c64", "--header=connection: close"],
            Some(3000),
        )?,
    ])
}
