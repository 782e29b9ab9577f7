//! Mutual TLS 1.3 with one pinned key pair, which both endpoints derive from the job's secret.

use std::sync::Arc;

use embersync_core::link::Side;
use embersync_core::{Error, Result, error};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct, DistinguishedName,
    PeerIncompatible, ServerConfig, ServerConnection, SignatureScheme,
};

/// The bytes that precede the seed in an Ed25519 private key in PKCS #8 (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// The client and server configurations for one key pair.
pub(crate) struct TlsConfig {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl TlsConfig {
    pub(crate) fn new(seed: [u8; 32]) -> Result<Self> {
        // rustls deprecates this provider because it has no post-quantum key exchange. aws-lc-rs takes
        // minutes to build.
        #[allow(deprecated)]
        let mut provider = ring::default_provider();
        // The fastest cipher suite on a CPU with AES instructions. Every endpoint supports it.
        provider.cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
        let provider = Arc::new(provider);
        let private_key = PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &seed].concat());
        let private_key = ring::sign::any_eddsa_type(&private_key).map_err(make_setup_error)?;
        let public_key =
            private_key.public_key().ok_or_else(|| error!(Io, "TLS setup failed: no public key"))?.to_vec();
        let key = Arc::new(CertifiedKey::new(vec![public_key.clone().into()], private_key));
        let verifier = Arc::new(PinnedKeyVerifier {
            public_key: public_key.into(),
            algorithms: provider.signature_verification_algorithms,
        });

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(make_setup_error)?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
        (client.resumption, client.enable_sni) = (Resumption::disabled(), false);
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(make_setup_error)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.send_tls13_tickets = 0;
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }

    pub(crate) fn create_session(&self, side: Side) -> Result<Connection> {
        // rustls requires a server name, which is neither sent nor verified.
        let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
        match side {
            Side::Calling => ClientConnection::new(self.client.clone(), name).map(Connection::from),
            Side::Answering => ServerConnection::new(self.server.clone()).map(Connection::from),
        }
        .map_err(make_setup_error)
    }
}

fn make_setup_error(cause: rustls::Error) -> Error {
    error!(Io, "TLS setup failed: {cause}")
}

/// Accepts one raw public key (RFC 7250), and signatures made with it.
#[derive(Debug)]
struct PinnedKeyVerifier {
    public_key: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl PinnedKeyVerifier {
    fn check_key(&self, presented_key: &[u8]) -> Result<(), rustls::Error> {
        (presented_key == &*self.public_key).then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// Implements the methods that `ServerCertVerifier` and `ClientCertVerifier` share.
macro_rules! impl_signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            verify_tls13_signature_with_raw_key(message, &self.public_key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for PinnedKeyVerifier {
    fn verify_server_cert(
        &self,
        presented_key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check_key(presented_key).map(|()| ServerCertVerified::assertion())
    }

    impl_signature_methods!();
}

impl ClientCertVerifier for PinnedKeyVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented_key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check_key(presented_key).map(|()| ClientCertVerified::assertion())
    }

    impl_signature_methods!();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_handshake(client: &TlsConfig, server: &TlsConfig) -> Result<(), rustls::Error> {
        let mut sessions =
            [client.create_session(Side::Calling).unwrap(), server.create_session(Side::Answering).unwrap()];
        for _ in 0..4 {
            let mut bytes = Vec::new();
            while sessions[0].wants_write() {
                sessions[0].write_tls(&mut bytes).unwrap();
            }
            let mut remaining = &bytes[..];
            while !remaining.is_empty() {
                sessions[1].read_tls(&mut remaining).unwrap();
                sessions[1].process_new_packets()?;
            }
            sessions.swap(0, 1);
        }
        assert!(
            sessions
                .iter()
                .all(|session| !session.is_handshaking() && session.protocol_version() == Some(TLS13.version))
        );
        Ok(())
    }

    #[test]
    fn only_the_key_derived_from_the_same_secret_is_accepted() {
        let [config, same_key_config, other_key_config] = [1, 1, 2].map(|byte| TlsConfig::new([byte; 32]).unwrap());
        assert_eq!(run_handshake(&config, &same_key_config), Ok(()));
        assert_eq!(run_handshake(&config, &other_key_config), Err(CertificateError::UnknownIssuer.into()));

        // A client that trusts the server's key but presents a different one.
        let mut client = ClientConfig::clone(&config.client);
        client.client_auth_cert_resolver = other_key_config.client.client_auth_cert_resolver.clone();
        let untrusted_client = TlsConfig { client: Arc::new(client), server: other_key_config.server };
        assert_eq!(run_handshake(&untrusted_client, &config), Err(CertificateError::UnknownIssuer.into()));
    }
}
