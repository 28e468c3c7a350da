//! TLS settings, for serving and for calling out.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::cli::BadInput;
use crate::policy_files::read_text;

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub(crate) fn acceptor(chain: &Path, key: &Path) -> anyhow::Result<TlsAcceptor> {
    let unreadable = |flag: &str, what: &str, path: &Path| {
        BadInput(format!("{flag}: cannot read {} as a PEM {what}", path.display()))
    };
    let certificates = read_text(chain)
        .and_then(|text| Ok(CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>()?))
        .with_context(|| unreadable("--tls-cert", "certificate", chain))?;
    let private_key = read_text(key)
        .and_then(|text| Ok(PrivateKeyDer::from_pem_slice(text.as_bytes())?))
        .with_context(|| unreadable("--tls-key", "private key", key))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, private_key)
        .with_context(|| {
            BadInput(format!("{} and {} are not a certificate and its key", chain.display(), key.display()))
        })?;
    // Without tickets, only the last 256 sessions could be resumed.
    config.ticketer = rustls::crypto::aws_lc_rs::Ticketer::new()?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

/// Trusts the system's roots, or those in `SSL_CERT_FILE`.
pub(crate) fn client_config() -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    anyhow::ensure!(
        !roots.is_empty(),
        "found no root certificates; install ca-certificates or set SSL_CERT_FILE"
    );
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
