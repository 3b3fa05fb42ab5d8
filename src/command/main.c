/* bin/ferrule. The command lives in the library, so the two cannot be of different versions. */
int ferrule_command_main(int count, char **words);

int main(int count, char **words) { return ferrule_command_main(count, words); }
