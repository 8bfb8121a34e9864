use IO::Socket::INET;
$| = 1;
my $server = IO::Socket::INET->new(LocalPort => 7000, Listen => 8) or die $!;
print "listening\n";
while (my $client = $server->accept) { print $client "up\n" }
