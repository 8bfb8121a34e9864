//! TLS, and whom to trust.
//!
//! ureq's own connector has no place for a verifier, and the stock verifier refuses the self-signed certificate that
//! `openssl req -x509` makes, which many private registries have.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use isoexec_protocol::{Kind, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme,
    StreamOwned,
};
use ureq::Error;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, Transport, TransportAdapter,
};

use super::resolver::bare_host;

/// The certificates in PEM files, each of which must have one.
pub fn read_authorities(files: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>> {
    let mut all = Vec::new();
    for file in files {
        let refuse = |why: String| Kind::Invalid.because(format!("--registry-ca {}: {why}", file.display()));
        let pem = std::fs::read(file).map_err(|error| refuse(error.to_string()))?;
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
        match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
            Ok(found) if !found.is_empty() => all.extend(found),
            _ => return Err(refuse("it is not a PEM file of certificates".into())),
        }
    }
    Ok(all)
}

/// Trusts the system's authorities and the operator's.
#[derive(Debug)]
struct Verifier {
    given: Vec<CertificateDer<'static>>,
    /// Read when the first certificate comes, which by plain HTTP is never.
    system: OnceLock<Vec<CertificateDer<'static>>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn system(&self) -> &[CertificateDer<'static>] {
        self.system.get_or_init(|| rustls_native_certs::load_native_certs().certs)
    }

    fn trusted(&self) -> impl Iterator<Item = CertificateDer<'_>> {
        self.given.iter().chain(self.system()).map(|certificate| certificate[..].into())
    }

    /// Why a certificate was refused, and the remedy.
    fn explain(&self, error: &CertificateError) -> String {
        match error {
            CertificateError::UnknownIssuer if self.system().is_empty() => {
                "its certificate is from an unknown authority, and this system has no certificate authorities: \
                 install ca-certificates, or give --registry-ca"
                    .into()
            }
            CertificateError::UnknownIssuer => {
                "its certificate is from an unknown authority, which --registry-ca can add".into()
            }
            CertificateError::Other(cause) => {
                format!("its certificate is refused ({cause}); if it is self-signed, give it as --registry-ca")
            }
            other => format!("its certificate is refused: {other}"),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.trusted());
        let parsed = ParsedCertificate::try_from(certificate)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // This is how webpki refuses an authority's certificate as a server's, after it has checked the dates.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted().any(|trusted| trusted == *certificate) => {}
            verdict => verdict?,
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Puts TLS on the connections of `https` URLs.
///
/// It fails with `Error::TlsRequired` if the server does not speak TLS, and with `Error::Other` if it does but the
/// two cannot agree.
#[derive(Debug)]
pub struct TlsConnector {
    config: Arc<ClientConfig>,
    verifier: Arc<Verifier>,
}

impl TlsConnector {
    pub fn new(authorities: &[PathBuf]) -> Result<Self> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, which no registry demands")]
        let provider = ring::default_provider();
        let verifier = Arc::new(Verifier {
            given: read_authorities(authorities)?,
            system: OnceLock::new(),
            algorithms: provider.signature_verification_algorithms,
        });
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .expect("ring has cipher suites for the default versions")
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_no_client_auth();
        Ok(Self { config: config.into(), verifier })
    }
}

impl<In: Transport> Connector<In> for TlsConnector {
    type Out = Either<In, TlsTransport>;

    fn connect(&self, details: &ConnectionDetails, plain: Option<In>) -> Result<Option<Self::Out>, Error> {
        let plain = match plain {
            Some(plain) if details.needs_tls() => plain,
            other => return Ok(other.map(Either::A)),
        };
        let name = ServerName::try_from(bare_host(details.uri).to_owned())
            .map_err(|error| Error::Other(error.into()))?;
        let mut connection = ClientConnection::new(self.config.clone(), name)?;
        let mut socket = TransportAdapter::new(plain.boxed(), details.current_time.clone());
        socket.set_timeout(details.timeout);
        connection.complete_io(&mut socket).map_err(|error| match error.downcast() {
            Ok(rustls::Error::InvalidMessage(_)) => Error::TlsRequired,
            Ok(rustls::Error::InvalidCertificate(cause)) => {
                Error::Other(self.verifier.explain(&cause).into())
            }
            Ok(other) => Error::Other(format!("TLS failed: {other}").into()),
            Err(error) => error.into(),
        })?;
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Either::B(TlsTransport { stream: StreamOwned::new(connection, socket), buffers })))
    }
}

/// A connection whose handshake is done.
pub struct TlsTransport {
    stream: StreamOwned<ClientConnection, TransportAdapter>,
    buffers: LazyBuffers,
}

impl std::fmt::Debug for TlsTransport {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("TlsTransport").finish_non_exhaustive()
    }
}

impl Transport for TlsTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// What `openssl req -x509` makes for `r.test`. It lasts for one day.
    const SELF_SIGNED: &str = "-----BEGIN CERTIFICATE-----
MIIBPzCB8qADAgECAhRM1O639M1Ifa8gAlQcNNmHlj8xYDAFBgMrZXAwDDEKMAgG
A1UEAwwBcjAeFw0yNjEyMjkyMDAxMDNaFw0yNjEyMzAyMDAxMDNaMAwxCjAIBgNV
BAMMAXIwKjAFBgMrZXADIQAqM7PtuWy2w9SucSOv5N/6T6DOyNfM1Q/jEFSCtp3/
0qNmMGQwHQYDVR0OBBYEFNYxajhXu3wiV7lsxljurgPYIGuHMB8GA1UdIwQYMBaA
FNYxajhXu3wiV7lsxljurgPYIGuHMA8GA1UdEwEB/wQFMAMBAf8wEQYDVR0RBAow
CIIGci50ZXN0MAUGAytlcANBAA3KkUXo7yxYcxBN5wZZYi0qOdSpony2tsFKnubY
idIPXvcq+HIAWXb7zfjHtwPUCSSZowgwwjV5emLlDKuP6Qc=
-----END CERTIFICATE-----";
    const WITHIN_ITS_DAY: u64 = 1_798_578_063;

    #[test]
    fn a_self_signed_certificate_is_trusted_if_given_for_its_own_name_and_dates() {
        let certificate = CertificateDer::from_pem_slice(SELF_SIGNED.as_bytes()).unwrap();
        let trusts = |given: &[CertificateDer<'static>], name: &str, seconds| {
            let algorithms = TlsConnector::new(&[]).unwrap().verifier.algorithms;
            let verifier = Verifier { given: given.to_vec(), system: OnceLock::new(), algorithms };
            let now = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
            verifier.verify_server_cert(&certificate, &[], &name.try_into().unwrap(), &[], now).is_ok()
        };
        let given = [certificate.clone()];
        assert!(trusts(&given, "r.test", WITHIN_ITS_DAY));
        assert!(!trusts(&[], "r.test", WITHIN_ITS_DAY));
        assert!(!trusts(&given, "other.test", WITHIN_ITS_DAY));
        assert!(!trusts(&given, "r.test", WITHIN_ITS_DAY + 86_400));
    }
}
