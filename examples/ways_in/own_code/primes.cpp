// kernelfarm build: g++ -O2 primes.cpp -o primes
// kernelfarm test: pytest -q test_primes.py
// kernelfarm timing: ./primes 300000
#include <cstdio>
#include <cstdlib>
#include <vector>

// EVOLVE-BLOCK-START
int count_primes(int below) {
    int count = 0;
    for (int n = 2; n < below; n++) {
        bool prime = true;
        for (int d = 2; d * d <= n && prime; d++) prime = n % d != 0;
        count += prime;
    }
    return count;
}
// EVOLVE-BLOCK-END

int main(int, char** arguments) { std::printf("%d\n", count_primes(std::atoi(arguments[1]))); }
