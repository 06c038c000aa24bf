use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::StatusCode;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use super::{Evidence, Identities, Keyring, remote::Remote};
use crate::base::{
    config::{Config, Watched},
    secrets::Credential,
    tasks::Supervisor,
    warnings::{Concern, Warnings},
};

const ISSUER: &str = "https://login.example.org";

struct Site {
    folder: TempDir,
    config: Arc<Config>,
    identities: Identities,
    warnings: Warnings,
}

impl Site {
    /// `DIR` in `settings` stands for its folder.
    fn new(settings: &str) -> Site {
        let (folder, warnings) = (TempDir::new().unwrap(), Warnings::default());
        let text = format!("pools.main.backends = ['a:1']\n{settings}")
            .replace("DIR", folder.path().to_str().unwrap());
        let config = Arc::new(Config::from_text(text, None).unwrap());
        let identities = Identities::new(config.clone(), Supervisor::default(), warnings.clone());
        Site { folder, config, identities, warnings }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes or deletes a file, and returns the warnings that follow.
    fn put(&self, name: &str, contents: Option<&str>) -> String {
        contents
            .map_or_else(
                || fs::remove_file(self.path(name)),
                |text| fs::write(self.path(name), text),
            )
            .unwrap();
        let keyring = Keyring::read(&self.config, &self.identities.keyring(), &Watched::default());
        self.identities.apply(self.config.clone(), keyring.into());
        self.warnings.current().into_iter().map(|(_, text)| text).collect()
    }

    /// The tenant's name, or else why there is none.
    async fn who(&self, token: Option<&str>, address: [u8; 4]) -> Result<String, String> {
        let header = token
            .map(|token| (http::header::AUTHORIZATION, format!("Bearer {token}").parse().unwrap()));
        let (credential, endpoint) =
            (&Credential::take(&mut header.into_iter().collect()), &self.config.endpoints[0]);
        let evidence =
            Evidence { credential, certificate: None, address: address.into(), endpoint };
        let identity = self.identities.identify(evidence).await.map_err(|status| status.message)?;
        Ok(identity
            .subject
            .into_iter()
            .fold(identity.rules.name.clone(), |name, subject| name + ":" + &subject))
    }

    async fn bearer(&self, token: &str) -> Result<String, String> {
        self.who(Some(token), [192, 0, 2, 1]).await
    }
}

struct Signer(Ed25519KeyPair);

impl Signer {
    fn new() -> Signer {
        Signer(Ed25519KeyPair::generate().unwrap())
    }

    fn key_set(&self) -> String {
        let x = BASE64_URL_SAFE_NO_PAD.encode(self.0.public_key());
        json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "x": x }] }).to_string()
    }

    fn sign(&self, subject: &str, change: impl FnOnce(&mut serde_json::Value)) -> String {
        let in_a_day = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 86_400;
        let mut claims = json!({ "iss": ISSUER, "aud": "gpus", "sub": subject, "exp": in_a_day });
        change(&mut claims);
        let key = EncodingKey::from_ed_der(self.0.to_pkcs8().unwrap().as_ref());
        jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &claims, &key).unwrap()
    }
}

fn with_issuer(tenants: &str) -> Site {
    Site::new(&format!(
        "issuers.vo = {{ issuer = '{ISSUER}', audience = 'gpus', jwks = 'DIR/keys' }}\n{tenants}"
    ))
}

#[tokio::test]
async fn a_token_wins_then_the_nearest_network_then_the_endpoint() {
    let site = Site::new(
        "endpoints.main.tenant = 'guest'
        tenants.guest = {}
        tenants.ada.tokens = ['ada-token']
        tenants.campus.networks = ['192.0.2.0/24']
        tenants.lab.networks = ['192.0.2.8/29']",
    );
    for (token, address, expected) in [
        (Some("ada-token"), [192, 0, 2, 9], "ada"),
        (None, [192, 0, 2, 9], "lab"),
        (None, [192, 0, 2, 1], "campus"),
        (None, [198, 51, 100, 1], "guest"),
    ] {
        assert_eq!(site.who(token, address).await.as_deref(), Ok(expected));
    }
    assert!(site.bearer("wrong").await.unwrap_err().ends_with("its token is not known"));
}

#[tokio::test]
async fn a_token_file_that_is_emptied_deleted_or_invalid_grants_nothing() {
    let site = Site::new("tenants.ada.token_files = ['DIR/ada']\ntenants.bo.tokens = ['bo-token']");
    for (contents, words) in
        [(Some(" \n"), "is empty"), (None, "cannot read"), (Some("ada-token\ntwo words"), "ada:2")]
    {
        assert_eq!(site.put("ada", Some("# Ada\r\nada-token\r\n")), "");
        assert_eq!(site.bearer("ada-token").await.as_deref(), Ok("ada"));
        let warning = site.put("ada", contents);
        assert!(warning.contains(words) && warning.ends_with("it grants nothing"), "{warning}");
        assert!(site.bearer("ada-token").await.is_err() && site.bearer("bo-token").await.is_ok());
    }
}

#[tokio::test]
async fn no_file_can_take_another_tenants_token() {
    let site = Site::new(
        "tenants.ada = { token_files = ['DIR/ada'], tokens = ['own'] }\ntenants.bo.token_files = ['DIR/bo']",
    );
    site.put("ada", Some("shared"));
    assert!(
        site.put("bo", Some("shared\nown\nbo-token")).contains("tenant `ada` has the same token")
    );
    assert!(site.bearer("shared").await.is_err());
    assert_eq!(
        (site.bearer("own").await, site.bearer("bo-token").await),
        (Ok("ada".into()), Ok("bo".into()))
    );
}

#[tokio::test]
async fn a_jwt_is_a_named_tenants_or_else_a_templates() {
    let site = with_issuer(
        "tenants.users = { per_subject = true, jwt.issuer = 'vo' }
        tenants.robots.jwt = { issuer = 'vo', subjects = ['robot-*'] }",
    );
    let signer = Signer::new();
    site.put("keys", Some(&signer.key_set()));
    assert_eq!(site.bearer(&signer.sign("robot-1", |_| ())).await.as_deref(), Ok("robots"));
    assert_eq!(site.bearer(&signer.sign("ada", |_| ())).await.as_deref(), Ok("users:ada"));
    for (claim, value, why) in [
        ("exp", json!(1), "has expired"),
        ("aud", json!("storage"), "is for another audience"),
        ("iss", json!("https://other.example.org"), "from an issuer that is not known"),
        ("sub", json!(""), "its subject is empty"),
    ] {
        let refusal =
            site.bearer(&signer.sign("ada", |claims| claims[claim] = value)).await.unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
    assert!(
        site.bearer(&Signer::new().sign("ada", |_| ()))
            .await
            .unwrap_err()
            .contains("is not signed")
    );
}

#[tokio::test]
async fn a_key_file_outlasts_damage_and_not_a_withdrawal() {
    let (site, signer) = (with_issuer("tenants.users.jwt.issuer = 'vo'"), Signer::new());
    let token = signer.sign("ada", |_| ());
    for withdrawal in [Some(""), None, Some(r#"{"keys": []}"#)] {
        site.put("keys", Some(&signer.key_set()));
        assert!(site.put("keys", Some(r#"{"keys": ["#)).ends_with("the last good copy stays"));
        assert!(site.bearer(&token).await.is_ok());
        assert!(site.put("keys", withdrawal).ends_with("it grants nothing"));
        site.put("keys", Some("damaged again"));
        assert!(site.bearer(&token).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn published_keys_outlast_an_outage_and_not_a_withdrawal() {
    let (warnings, keys) = (Warnings::default(), Signer::new().key_set());
    let url = "https://user:secret@login.example.org/keys?secret".parse().unwrap();
    let (remote, answer) =
        (Remote::new(&url, warnings.slot(Concern::Credentials)), Mutex::new((200, "")));
    let fetch = || {
        let (status, body) = *answer.lock();
        std::future::ready(Ok((StatusCode::from_u16(status).unwrap(), body.to_owned().into())))
    };
    let check = async {
        for (failure, stays) in [
            ((503, ""), true),
            ((200, "<html>"), true),
            ((404, ""), false),
            ((200, r#"{"keys":[]}"#), false),
        ] {
            for (given, has_keys, warns) in [((200, &*keys), true, false), (failure, stays, true)] {
                *answer.lock() = given;
                tokio::time::sleep(Duration::from_millis(1)).await;
                remote.read_again().await;
                let shown = format!("{:?}", warnings.current());
                assert_eq!(
                    (!remote.keys.load().is_empty(), shown.contains("example.org/keys")),
                    (has_keys, warns)
                );
                assert!(!shown.contains("secret"));
            }
        }
    };
    tokio::select! {
        () = remote.follow(Duration::from_secs(300), fetch, || ()) => unreachable!(),
        () = check => {}
    }
}
