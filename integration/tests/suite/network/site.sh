# Fills the current directory with a certificate, and with one small package for each package manager.
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=web.test \
    -addext subjectAltName=DNS:web.test -keyout server.pem -out ca.pem 2>/dev/null
cat ca.pem >>server.pem

mkdir -p simple/hello wheel/hello-1.dist-info
echo 'print("from pip")' >wheel/hello.py
printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' >wheel/hello-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >wheel/hello-1.dist-info/WHEEL
touch wheel/hello-1.dist-info/RECORD
(cd wheel && /usr/bin/python3 -m zipfile -c ../simple/hello/hello-1-py3-none-any.whl ./*)

mkdir -p debian deb/DEBIAN
chmod 755 deb/DEBIAN
echo 'from apt' >deb/greeting
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >deb/DEBIAN/control
dpkg-deb --build deb debian/hello.deb >/dev/null
(cd debian && dpkg-scanpackages . >Packages 2>/dev/null)

mkdir npm package
echo '{"name": "hello", "version": "1.0.0"}' >package/package.json
echo 'console.log("from npm")' >package/index.js
tar -czf npm/hello.tgz package
echo '{"name": "hello", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
    {"name": "hello", "version": "1.0.0", "dist": {"tarball": "https://web.test/npm/hello.tgz"}}}}' >npm/hello

mkdir -p crates/he/ll hello-1.0.0/src
printf '[package]\nname = "hello"\nversion = "1.0.0"\n' >hello-1.0.0/Cargo.toml
echo 'from cargo' >hello-1.0.0/src/lib.rs
tar -czf crates/hello.crate hello-1.0.0
echo '{"dl": "http://web.test/crates/{crate}.crate"}' >crates/config.json
printf '{"name": "hello", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%s"}\n' \
    "$(sha256sum <crates/hello.crate | cut -d ' ' -f 1)" >crates/he/ll/hello

git init --quiet repository
(cd repository && echo 'from git' >greeting && git add . && git -c user.name=a -c user.email=a@b commit -qm first &&
    git update-server-info)
